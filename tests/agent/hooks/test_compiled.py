"""torch.compile under obsrt, judged against the same program with no obsrt."""

import json
import sys

import pytest
import torch
from counts import calls, sample, total
from processes import OBSRT, script, succeed
from torch import nn

import obsrt

pytestmark = pytest.mark.slow

PROGRAM = """
    import json, sys, threading, torch
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(12, 8), batch_size=4)

    @torch.compile(backend=sys.argv[1])
    def train(batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    # The thread comes first: PyTorch can abort if one that ran backward ends as Python does.
    losses = []
    thread = threading.Thread(target=lambda: losses.append(train(torch.ones(4, 8)).item()))
    thread.start()
    thread.join()
    losses += [train(batch).item() for batch in loader]
    print(json.dumps([losses, counters["stats"], sum(counters["graph_break"].values())]))
"""


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_results_and_graphs_are_the_same_with_no_new_breaks(tmp_path, probe, backend):
    program, report = script(tmp_path, PROGRAM), tmp_path / "report.json"
    losses, graphs, breaks = json.loads(succeed(sys.executable, program, backend).stdout)
    options = ["--port=off", "--probe", probe, "--report", report]
    watched = json.loads(succeed(*OBSRT, "run", *options, program, backend).stdout)
    assert watched[:2] == [losses, graphs] and watched[2] <= breaks
    ops = {row["op"]: row["calls"] for row in json.loads(report.read_text())["ops"]}
    assert ops["compiled::train.backward"] == 4
    assert "aten::gelu" not in ops
    assert json.loads(report.read_text())["steps"] == 4


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_region_is_one_op_and_tracing_is_none(watch, gpu, backend):
    def wave(x):
        return x.sin() * (2 if x.is_cuda and "cuda" in str(x.device) else 0)

    x = torch.ones(3, device=gpu)
    with watch() as session:
        compiled = torch.compile(wave, backend=backend, fullgraph=True)
        results = [compiled(x) for _ in range(3)]
    assert calls(session, op="compiled::wave", device=gpu) == calls(session) == 3
    torch.testing.assert_close(results[-1], 2 * x.sin())


def test_a_download_in_compiled_code_is_counted(watch, gpu):
    def scaled(x):
        torch._dynamo.graph_break()
        return x.cos().cpu()

    x = torch.ones(3, device=gpu)
    with watch() as session:
        torch.compile(scaled, backend="aot_eager")(x)
    assert total(session, "syncs") == total(session, "copies") == 1
    assert next(iter(session.snapshot().syncs)).site.file == __file__


def test_fake_tensors_are_not_counted(watch):
    layer = nn.Linear(2, 2)
    with watch() as session, torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        layer(torch.ones(2))
    assert calls(session, device="cpu") == 0


def test_compiled_code_runs_on_after_its_session():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with obsrt.start(port=None) as session:
        compiled(torch.ones(1))
    assert compiled(torch.ones(1)).item() == 2
    assert calls(session, op="compiled::<lambda>") == 1


def test_a_region_that_fails_is_an_op_error(watch):
    def pick(x, index):
        return x[index]

    x = torch.ones(3)
    with watch() as session:
        compiled = torch.compile(pick, backend="eager")
        compiled(x, torch.tensor([1]))
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([7]))
    assert calls(session, op="compiled::pick") == 2
    assert sample(session.scrape(), "obsrt_op_errors_total", op="compiled::pick") == 1
