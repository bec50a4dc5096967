"""Inside a subclass or a mode PyTorch turns most dispatch keys off. Its profiler is the judge."""

import functools
import json
from pathlib import Path

import pytest
import torch
from counts import total
from hidden import innermost
from processes import OBSRT, TORCHRUN, succeed
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def in_a_subclass(x):
    pair = TwoTensor(x.detach(), x.detach().clone())
    torch.ops.aten._to_copy(pair, device=torch.device("cpu"))


def in_a_mode(x):
    with FlopCounterMode(display=False):
        x.sum().item(), bool(x[0]), x.cpu(), x.nonzero()


def in_a_selective_checkpoint(x):
    def block(x):
        return x.sin() * x.sum().item() * torch.ones(2).to(x.device)

    saving = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.sin.default]
    )
    checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=saving).sum().backward()


@pytest.mark.parametrize("work", [in_a_subclass, in_a_mode, in_a_selective_checkpoint])
def test_copies_and_syncs_are_the_profilers(watch, gpu, work):
    x = torch.ones(2, device=gpu, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        work(x)
    seen = innermost(profile, "aten::nonzero", "aten::_to_copy", "aten::_local_scalar_dense")
    with watch() as session:
        work(x)
    assert total(session, "copies") == seen["aten::_to_copy"] > 0
    assert total(session, "syncs") == seen.total()


def test_dtensors_collectives_and_syncs_are_the_profilers(tmp_path, kind, second_gpu, probe):
    options = "--port=off", f"--probe={probe}", *["--simulate-gpus=2"] * (kind == "sim")
    program = Path(__file__).parents[2] / "hidden.py"
    succeed(*OBSRT, "run", *options, *TORCHRUN, "--nproc-per-node=2", program, cwd=tmp_path)
    found = json.loads((tmp_path / "counts.json").read_text())
    assert len(found) == 5
    for name, (profiler, obsrt) in found.items():
        assert obsrt == profiler and all(profiler), name
