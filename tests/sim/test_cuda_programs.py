"""Code written for CUDA. Each test holds on real GPUs too, which keeps the simulation honest."""

import copy
import io
import pickle
import sys

import pytest
import torch
from processes import OBSRT, run, script, succeed
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.ones(2, device=0),
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda(0, non_blocking=True),
        lambda: torch.ones(2).pin_memory().to("cuda:0", non_blocking=True),
        lambda: torch.tensor([1.0, 1.0], device=torch.device("cuda", 0)),
        lambda: torch.ones(2, device=torch.accelerator.current_accelerator()),
        lambda: torch.ones(2).type(torch.cuda.FloatTensor),
        lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
        lambda: torch.cuda.FloatTensor([1, 1]),
        lambda: nn.BatchNorm1d(2).cuda().weight,
    ],
)
@pytest.mark.filterwarnings("ignore:The torch.cuda")
def test_each_way_to_ask_for_cuda_gives_a_cuda_tensor(make, gpu):
    tensor = make()
    assert tensor.is_cuda and tensor.tolist() == [1, 1]
    assert tensor.device == torch.device("cuda:0") and tensor.device.type == "cuda"
    assert str(tensor.device) == "cuda:0" and str(tensor.device).startswith("cuda")
    assert f"{tensor.device}".encode() == gpu.encode()
    assert tensor.cuda() is tensor.to("cuda") is tensor
    assert isinstance(tensor, torch.cuda.FloatTensor) and tensor.type() == "torch.cuda.FloatTensor"
    assert not tensor.cpu().is_cuda


def test_the_current_device(second_gpu):
    assert torch.cuda.is_available() and torch.cuda.device_count() >= 2
    with torch.cuda.device("cuda:1"):
        assert torch.ones(1).cuda().device == torch.device(second_gpu)
    assert torch.cuda.current_device() == 0
    torch.cuda.set_device(1)
    assert torch.accelerator.current_device_index() == 1
    torch.cuda.set_device("cuda:0")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(torch.cuda.device_count())


def test_streams_and_events():
    side, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in "ab")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        start.record()
        torch.cuda._sleep(200_000_000)
        torch.ones(1, device="cuda").record_stream(side)
        end.record()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.current_stream().wait_event(side.record_event())
    torch.cuda.synchronize()
    assert end.query() and side.query() and start.elapsed_time(end) > 0


def test_memory_statistics():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block = torch.empty(2**20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated("cuda:0") == before + 2**20 <= torch.cuda.memory_reserved()
    del block
    assert torch.cuda.max_memory_allocated() == before + 2**20
    free, total = torch.cuda.mem_get_info()
    assert free <= total == torch.cuda.get_device_properties(0).total_memory
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert torch.cuda.get_device_name() and torch.cuda.get_device_capability() > (1, 0)


def test_seeding_a_gpu_repeats_its_numbers_and_leaves_the_cpus_alone():
    torch.rand(1)
    state, draws = torch.get_rng_state(), []
    for _ in range(2):
        torch.cuda.manual_seed(7)
        draws.append(torch.rand(3, device="cuda"))
    assert_close(*draws)
    assert_close(torch.get_rng_state(), state)
    assert torch.cuda.initial_seed() == 7
    saved = torch.cuda.get_rng_state()
    first = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(saved)
    assert_close(torch.rand(3, device="cuda"), first)


def test_a_generator_of_ones_own():
    def draw():
        return torch.randn(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1))

    assert_close(draw(), draw())


def test_checkpointing_repeats_dropout():
    x = torch.ones(64, device="cuda", requires_grad=True)
    output = checkpoint(nn.Dropout(), x, use_reentrant=False)
    output.sum().backward()
    assert_close(x.grad, output.detach())


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}])
def test_mixed_precision_skips_a_step_that_overflows(options):
    layer, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler("cuda", init_scale=2.0**16)
    optimizer, moved = torch.optim.AdamW(layer.parameters(), **options), []
    for _ in range(2):
        before = layer.weight.detach().clone()
        with torch.autocast("cuda"):
            output = layer(torch.ones(1, 4, device="cuda"))
            assert torch.is_autocast_enabled() and output.dtype == torch.half
            assert output.softmax(1).dtype == torch.float
        optimizer.zero_grad()
        scaler.scale(output.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(layer.weight, before))
    assert (moved, scaler.get_scale()) == ([False, True], 2.0**15)


def test_a_checkpoint_is_cudas_and_loads_without_obsrt(tmp_path):
    state = {"weight": torch.arange(3).cuda(), "device": torch.device("cuda:0")}
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt")["weight"].is_cuda
    source = "import torch; print(torch.load('state.pt', map_location='cpu'))"
    printed = succeed(sys.executable, "-c", source, cwd=tmp_path).stdout
    assert printed == "{'weight': tensor([0, 1, 2]), 'device': device(type='cuda', index=0)}\n"

    file = io.BytesIO()
    torch.save(torch.ones(1), file)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cuda").is_cuda
    for clone in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert_close(clone["weight"], state["weight"])


def test_data_parallel_matches_one_device(second_gpu):
    layer, batch = nn.Linear(3, 2).cuda(), torch.randn(4, 3)
    gradients = [
        torch.autograd.grad(module(batch.cuda()).square().sum(), layer.weight)
        for module in (layer, nn.DataParallel(layer, [0, 1]))
    ]
    assert_close(*gradients)


def test_a_compiled_module_trains():
    layer, batch = nn.Sequential(nn.Linear(2, 2), nn.GELU()).cuda(), torch.ones(2).cuda()
    gradients = [
        torch.autograd.grad(torch.sum(module(batch)), layer[0].weight)
        for module in (layer, torch.compile(layer, fullgraph=True))
    ]
    assert_close(*gradients)


def test_the_profiler_runs(capfd):
    with torch.profiler.profile() as profile:
        torch.ones(2, device="cuda").neg()
    assert "aten::neg" in profile.key_averages().table()
    assert "Failed" not in capfd.readouterr().err


def test_a_forked_worker_cannot_use_the_gpu():
    torch.ones(1).cuda()
    loader = DataLoader([1], collate_fn=lambda _: torch.ones(1).cuda(), num_workers=1)
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


def simulate(directory, source, *options):
    program = script(directory, "import torch\n" + source)
    return run(*OBSRT, "run", "--port=off", "--simulate-gpus=1", *options, program)


def test_memory_past_the_simulated_capacity_runs_out(tmp_path):
    source = """
kept = torch.empty(2**19, dtype=torch.uint8, device="cuda")
try:
    kept.float()
except torch.cuda.OutOfMemoryError as error:
    print(error, torch.cuda.memory_allocated())
"""
    printed = simulate(tmp_path, source, "--simulate-memory=2MiB").stdout
    assert printed.startswith("CUDA out of memory") and printed.endswith(" 524288\n")


@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("torch.cuda.CUDAGraph()", "CUDA graphs"),
        ("torch.eye(2).to_sparse().cuda()", "sparse"),
        (
            "from torch.utils.cpp_extension import load_inline\n"
            "load_inline('k', '', cuda_sources='__global__ void k() {}', build_directory='.')",
            "a custom CUDA extension",
        ),
        (
            "torch.library.define('mine::op', '(Tensor x) -> Tensor')\n"
            "torch.library.impl('mine::op', 'CUDA', torch.clone)\n"
            "torch.ops.mine.op(torch.ones(1).cuda())",
            "mine::op",
        ),
    ],
    ids=["graph", "sparse", "extension", "op"],
)
def test_what_needs_a_real_gpu_gets_a_clear_error(tmp_path, monkeypatch, source, what):
    monkeypatch.chdir(tmp_path)
    assert f"obsrt cannot simulate {what}" in simulate(tmp_path, source).stderr
