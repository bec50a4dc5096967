"""Each name of `torch.cuda` works on the simulated GPUs, or says that it is not simulated."""

from functools import partial

import cuda_surface
import pytest
import torch
from processes import OBSRT, script, succeed
from torch.cuda import comm
from torch.nn import functional
from torch.testing import assert_close


def test_every_name_works_or_says_that_it_is_not_simulated(tmp_path):
    cuda_surface.check(tmp_path)


def test_a_refusal_names_what_the_program_called(tmp_path):
    source = """
        import torch

        for call in (
            torch.cuda.utilization,
            torch.cuda.memory._record_memory_history,
            torch.cuda.MemPool,
            torch.cuda.cudart().cudaHostRegister,
            torch._C._cuda_getCurrentBlasHandle,
        ):
            try:
                call()
            except RuntimeError as error:
                print(str(error).partition(":")[0].removeprefix("obsrt cannot simulate "))
        print(hasattr(torch._C, "no_such_name"))
    """
    result = succeed(*OBSRT, "run", "--port=off", "--simulate-gpus=1", script(tmp_path, source))
    assert result.stdout.split() == [
        "torch.cuda.utilization",
        "torch.cuda.memory._record_memory_history",
        "torch.cuda.memory.MemPool",
        "torch.cuda.cudart().cudaHostRegister",
        "torch._C._cuda_getCurrentBlasHandle",
        "False",
    ]


def test_the_properties_give_a_bandwidth(gpu):
    facts = torch.cuda.get_device_properties(gpu)
    assert 1e10 < 2 * facts.memory_clock_rate * 1e3 * facts.memory_bus_width / 8 < 1e14


def test_a_stream_keeps_its_priority_and_can_be_found_by_its_handle(gpu):
    urgent = torch.cuda.Stream(priority=-1)
    with torch.cuda.stream(urgent):
        assert torch.cuda.current_stream().priority == -1
    assert torch.cuda.current_stream().priority == 0
    for wrap in (torch.cuda.ExternalStream, torch.cuda.get_stream_from_external):
        with torch.cuda.stream(wrap(urgent.cuda_stream, 0)):
            assert torch.cuda.current_stream().cuda_stream == urgent.cuda_stream


def test_raw_memory_is_charged_until_it_is_deleted(gpu):
    before = torch.cuda.memory_allocated()
    pointer = torch.cuda.caching_allocator_alloc(4096)
    assert torch.cuda.memory_allocated() == before + 4096
    torch.cuda.caching_allocator_delete(pointer)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)


def test_a_setting_reads_back(gpu):
    cuda = torch.cuda
    for read, write, value in (
        (cuda.tunable.get_max_tuning_iterations, cuda.tunable.set_max_tuning_iterations, 7),
        (cuda.get_per_process_memory_fraction, cuda.set_per_process_memory_fraction, 0.5),
    ):
        before = read()
        write(value)
        changed = read()
        write(before)
        assert changed == pytest.approx(value) != before


def test_comm_fills_the_tensors_that_it_is_given(gpu, second_gpu):
    whole = torch.arange(3.0, device=gpu)
    parts = [torch.empty(1, device=gpu), torch.empty(2, device=second_gpu)]
    copy, gathered = torch.empty(3, device=second_gpu), torch.empty(3)
    comm.scatter(whole, out=parts)
    comm.gather(parts, out=gathered)
    comm.broadcast(whole, out=[copy])
    assert [part.tolist() for part in parts] == [[0], [1, 2]]
    assert gathered.tolist() == copy.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_histc_counts_integers_too(gpu, dtype):
    experts = torch.tensor([0, 3, 3, 1, 4], dtype=dtype, device=gpu)
    assert_close(experts.histc(4, 0, 3).cpu(), torch.tensor([1, 1, 0, 2], dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shrink",
    [
        partial(functional.avg_pool3d, kernel_size=2),
        partial(functional.interpolate, size=3, mode="bilinear", antialias=True),
        partial(functional.interpolate, size=3, mode="bicubic", antialias=True),
    ],
    ids=["avg_pool3d", "bilinear", "bicubic"],
)
def test_pooling_and_antialiasing_take_every_float_that_cuda_does(gpu, shrink, dtype):
    images = torch.randn(2, 4, 6, 6, dtype=dtype).to(memory_format=torch.channels_last)
    exact, on_gpu = images.double().clone().requires_grad_(), images.to(gpu).requires_grad_()
    expected, actual = shrink(exact), shrink(on_gpu)
    gradient = torch.randn_like(expected, dtype=dtype)
    expected.backward(gradient.double())
    actual.backward(gradient.to(gpu))
    assert_close(actual.cpu(), expected.to(dtype), check_stride=True)
    assert_close(on_gpu.grad.cpu(), exact.grad.to(dtype))


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_a_product_of_halves_can_be_asked_for_in_float32(gpu, name):
    product, shape = getattr(torch, name), (2, 4, 4) if name.endswith("bmm") else (4, 4)
    count, scales = (3, {"beta": 2, "alpha": 3}) if "add" in name else (2, {})
    halves = [torch.randn(shape, dtype=torch.bfloat16) for _ in range(count)]
    on_gpu = [each.to(gpu) for each in halves]
    expected = product(*(each.float() for each in halves), **scales)
    assert_close(product(*on_gpu, out_dtype=torch.float32, **scales).cpu(), expected)
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype or fp32"):
        product(*on_gpu, out_dtype=torch.float16)
