"""Ops that CUDA fuses: a simulated GPU holds what CUDA would, and gives the CPU's values."""

import collections
import contextlib
import copy
import gc
from functools import partial

import pytest
import torch
from counts import total
from processes import OBSRT, script, succeed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from obsrt.base.errors import ObsrtError
from obsrt.sim.fused import draws

KIB, MIB = 2**10, 2**20
FLASH, EFFICIENT, MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
BF16, FLOAT = torch.bfloat16, torch.float32
SINCE_2_14 = torch.__version__ >= (2, 14)


def inputs(dtype=BF16, query=(2, 4, 24, 16), key=None, value=None, mask=None, **options):
    """CPU tensors, and the other arguments."""
    shapes = query, key or query, value or key or query
    tensors = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    return [*tensors, *([] if mask is None else [mask()])], options


def moved(tensors):
    return [each.detach().cuda().requires_grad_(each.requires_grad) for each in tensors]


def with_gradients(function, tensors):
    """The last is a random number, which shows how many were drawn."""
    torch.manual_seed(1)
    output = function(*tensors)
    wanted = [each for each in tensors if each.requires_grad]
    return output, torch.autograd.grad(output.float().sin().sum(), wanted), torch.rand(())


def assert_same(on_gpu, on_cpu):
    assert_close(on_gpu, on_cpu, check_device=False)


def held_by(run):
    """The bytes that `run` asks for at its peak, and those that stay with its result."""
    # Autograd's thread lets go of a backward pass's tensors only after the pass has returned.
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="cuda", requires_grad=True)
        nothing.neg().backward(nothing.detach())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = run()
    after = torch.cuda.memory_stats()
    del result
    return [after[f"requested_bytes.all.{each}"] - before for each in ("peak", "current")]


def padding():
    return torch.arange(24).expand(2, 1, 1, 24) < torch.tensor([20, 0]).view(2, 1, 1, 1)


GROUPED = {"key": (2, 2, 24, 16), "enable_gqa": True}
CASES = {
    "bfloat16": (FLASH, {}),
    "float16, causal": (FLASH, {"dtype": torch.float16, "is_causal": True}),
    "scaled": (FLASH, {"scale": 0.3}),
    "odd head size": (FLASH, {"query": (2, 4, 24, 12)}),
    "grouped": (FLASH, GROUPED),
    "one new word": (FLASH, {"query": (2, 4, 1, 16), **GROUPED}),
    "float32": (EFFICIENT, {"dtype": FLOAT}),
    "padding": (EFFICIENT, {"mask": padding}),
    "unaligned mask": (
        EFFICIENT,
        {"key": (2, 4, 13, 16), "mask": lambda: torch.rand(24, 13) > 0.3},
    ),
    "learned bias": (
        EFFICIENT,
        {"dtype": FLOAT, "mask": lambda: torch.randn(4, 24, 24, requires_grad=True)},
    ),
    "causal, longer key": (EFFICIENT, {"key": (2, 4, 32, 16), "is_causal": True}),
    "wider value": (EFFICIENT, {"value": (2, 4, 24, 32)}),
    "wide heads": (EFFICIENT, {"query": (1, 2, 8, 264)}),
    "grouped, masked": (EFFICIENT if SINCE_2_14 else MATH, {"mask": padding, **GROUPED}),
    "one shared head": (FLASH if SINCE_2_14 else MATH, {"key": (2, 1, 24, 16)}),
    "float64": (MATH, {"dtype": torch.float64}),
    "float32, odd head size": (MATH, {"dtype": FLOAT, "query": (2, 4, 24, 6)}),
    "three dimensions": (MATH, {"query": (4, 24, 16)}),
    "broadcast batch": (MATH, {"key": (1, 4, 24, 16)}),
    "strided mask": (MATH, {"mask": lambda: (torch.rand(24, 24) > 0.3).T}),
}


def kernel_of(output):
    names, nodes = [], [output.grad_fn]
    for node in nodes:
        names.append(node.name())
        nodes += [each for each, _ in node.next_functions if each]
    kernels = {"Flash": FLASH, "Efficient": EFFICIENT, "SafeSoftmax": MATH}
    (kernel,) = {kernels[part] for part in kernels for name in names if part in name}
    return kernel


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("name", CASES)
def test_attention_takes_cudas_kernel_and_gives_the_cpus_values(name, dropout):
    kernel, case = CASES[name]
    tensors, options = inputs(**case)
    run = partial(attention, dropout_p=dropout, **options)
    on_gpu = with_gradients(run, moved(tensors))
    assert kernel_of(on_gpu[0]) == kernel
    # The CPU's own two kernels round differently.
    with sdpa_kernel(MATH) if kernel == MATH else contextlib.nullcontext():
        assert_same(on_gpu, with_gradients(run, tensors))


def test_the_programs_switches_and_order_choose_the_kernel():
    tensors = moved(inputs()[0])
    for allowed, kernel in [([EFFICIENT, MATH], EFFICIENT), ([MATH], MATH)]:
        with sdpa_kernel(allowed):
            assert kernel_of(attention(*tensors)) == kernel
            assert torch._fused_sdp_choice(*tensors) == int(kernel)
    with sdpa_kernel([MATH, FLASH], set_priority=True):
        assert kernel_of(attention(*tensors)) == MATH
    call = torch.backends.cuda.SDPAParams(*tensors, None, 0.0, False, False)
    assert torch.backends.cuda.can_use_flash_attention(call)
    torch.backends.cuda.enable_flash_sdp(False)
    try:
        assert kernel_of(attention(*tensors)) == EFFICIENT
        with pytest.warns(UserWarning, match="Flash attention is turned off"):
            assert not torch.backends.cuda.can_use_flash_attention(call, debug=True)
    finally:
        torch.backends.cuda.enable_flash_sdp(True)


@pytest.mark.parametrize("case", [{}, {"mask": padding, **GROUPED}])
def test_cudnn_attention_runs_when_it_alone_is_allowed(case):
    tensors, options = inputs(**case)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = attention(*moved(tensors), **options)
    assert_same(output, attention(*tensors, **options))


@pytest.mark.parametrize(
    ("allowed", "case", "error"),
    [
        ([FLASH], {"dtype": FLOAT}, r"No available kernel\. Aborting execution\..*needs float16"),
        ([FLASH], {"mask": padding}, "No available kernel.*takes no mask"),
        ([], {}, "No viable backend"),
        ([EFFICIENT], {"mask": lambda: torch.zeros(24, 24)}, "invalid dtype for bias"),
        ([EFFICIENT], {"mask": lambda: torch.zeros(24, 24).long()}, "Expected attn_mask dtype"),
        ([FLASH], {"value": (2, 4, 8, 16)}, "same sequence length"),
    ],
)
def test_attention_fails_as_on_cuda(allowed, case, error):
    with sdpa_kernel(allowed), pytest.raises(RuntimeError, match=error):
        attention(*moved(inputs(**case)[0]))


def test_a_mask_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        attention(*moved(inputs()[0]), padding())


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_flash_attention_holds_nothing_of_the_length_squared(dropout):
    tensors = moved(inputs(query=(4, 8, 512, 32))[0])
    size, sums, seeds = MIB, 64 * KIB, 24
    assert held_by(lambda: attention(*tensors, dropout_p=dropout)) == [size + sums + seeds] * 2
    output = attention(*tensors, dropout_p=dropout)
    gradient = torch.ones_like(output)
    reordered, in_float32 = 2 * size, 2 * size
    backward = held_by(lambda: torch.autograd.grad(output, tensors, gradient))
    assert backward == [3 * size + reordered + in_float32 + sums, 3 * size - sums - seeds]


def test_flash_attention_splits_a_long_key_for_a_short_query():
    tensors = moved(inputs(query=(1, 8, 1, 64), key=(1, 8, 1024, 64))[0])
    peak, kept = held_by(lambda: attention(*tensors))
    assert peak - kept == 4 * 8 * (64 + 1) * 4


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_efficient_attention_holds_its_mask_in_the_querys_dtype(dropout):
    tensors = moved(inputs(FLOAT, (2, 4, 512, 64), mask=lambda: torch.rand(512, 512) > 0.5)[0])
    size, sums, bias = MIB, 16 * KIB, MIB
    assert held_by(lambda: attention(*tensors, dropout))[1] == size + sums + bias
    output = attention(*tensors, dropout)
    gradient = torch.ones_like(output)
    workspace = size + 64 * 16
    peak, _ = held_by(lambda: torch.autograd.grad(output, tensors[:3], gradient))
    assert peak == 3 * size + workspace + sums


def offloaded(function, *tensors):
    with torch.autograd.graph.save_on_cpu():
        return function(*tensors)


@pytest.mark.parametrize("dtype", [BF16, FLOAT])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda run: partial(checkpoint, run, use_reentrant=False),
        lambda run: partial(offloaded, run),
        lambda run: torch.compile(run, fullgraph=True, dynamic=True),
    ],
    ids=["checkpoint", "offloaded", "compiled"],
)
def test_attentions_dropout_is_repeated_in_the_backward_pass(wrap, dtype):
    def run(*tensors):
        return attention(*tensors, dropout_p=0.25, is_causal=True)

    tensors, _ = inputs(dtype)
    assert_same(with_gradients(wrap(run), moved(tensors)), with_gradients(run, tensors))


def test_dropout_can_be_repeated_for_as_long_as_its_seed_stays_on_the_gpu(monkeypatch):
    monkeypatch.setattr(draws, "_recent", collections.deque(maxlen=0))
    tensors, run = inputs()[0], partial(attention, dropout_p=0.25)
    assert_same(with_gradients(run, moved(tensors)), with_gradients(run, tensors))
    with pytest.raises(ObsrtError, match="cannot repeat this attention's dropout"):
        with_gradients(partial(offloaded, run), moved(tensors))


def test_attentions_dropout_follows_a_gpu_that_is_seeded_apart():
    tensors, state, outputs = moved(inputs()[0]), torch.get_rng_state(), []
    for seed in (5, 5, 6):
        torch.cuda.manual_seed(seed)
        outputs.append(attention(*tensors, dropout_p=0.5))
    assert torch.equal(*outputs[:2]) and not torch.equal(*outputs[1:])
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast_leads_to_flash_attention():
    tensors, _ = inputs(FLOAT)
    with torch.autocast("cuda", BF16), torch.autocast("cpu", BF16):
        on_gpu, on_cpu = (with_gradients(attention, each) for each in (moved(tensors), tensors))
    assert kernel_of(on_gpu[0]) == FLASH
    assert_same(on_gpu, on_cpu)


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_is_fused_in_inference_mode(compiled):
    tensors, _ = inputs(query=(4, 8, 512, 32))
    run = torch.compile(lambda *each: attention(*each), fullgraph=True) if compiled else attention
    with torch.inference_mode():
        on_gpu = [each.cuda() for each in tensors]
        assert_same(run(*on_gpu), attention(*tensors))
        assert held_by(lambda: run(*on_gpu)) == [MIB + 64 * KIB + 24, MIB]


@pytest.mark.parametrize(("dtype", "kernel"), [(BF16, FLASH), (FLOAT, EFFICIENT)])
def test_a_causal_mask_aligned_to_the_last_key(dtype, kernel):
    tensors, _ = inputs(dtype, key=(2, 4, 32, 16))
    on_gpu = with_gradients(
        partial(attention, attn_mask=causal_lower_right(24, 32)), moved(tensors)
    )
    assert kernel_of(on_gpu[0]) == kernel
    mask = torch.ones(24, 32, dtype=torch.bool).tril(8)
    assert_same(on_gpu, with_gradients(partial(attention, attn_mask=mask), tensors))


def test_fused_ops_count_no_copy_sync_or_inner_op(watch):
    flash, efficient = moved(inputs()[0]), moved(inputs(FLOAT, mask=padding)[0])
    with watch() as session:
        for tensors in (flash, efficient):
            output = attention(*tensors, dropout_p=0.25)
            torch.rms_norm(output, [16]).half().softmax(1, FLOAT).sum().backward()
    assert total(session, "copies") == total(session, "syncs") == 0
    assert {key.device for key in session.snapshot().ops} == {"sim:0"}


def test_attention_on_heads_that_dtensor_has_sharded(tmp_path):
    source = """
        import torch
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.nn.functional import scaled_dot_product_attention as attention
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        mesh = init_device_mesh("cuda", (2,))
        for dtype in (torch.bfloat16, torch.float32):
            local = torch.randn(2, 4, 256, 16, dtype=dtype, device="cuda", requires_grad=True)
            sharded, results = DTensor.from_local(local, mesh, [Shard(1)]), []
            for x in (local, sharded):
                torch.manual_seed(0)
                output = attention(x, x, x, dropout_p=0.25, is_causal=True)
                output = output.to_local() if x is sharded else output
                results.append([output, *torch.autograd.grad(output.sum(), local)])
            torch.testing.assert_close(*results)
            with torch.no_grad():
                torch.cuda.reset_peak_memory_stats()
                placements = attention(sharded, sharded, sharded).placements
            print(placements == (Shard(1),), torch.cuda.max_memory_allocated() < 2**21)
    """
    command = *OBSRT, "run", "--port=off", "--simulate-gpus=1", script(tmp_path, source)
    assert succeed(*command, timeout=300).stdout.split() == ["True"] * 4


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_the_encoders_fast_path_holds_attention_weights_only_with_a_mask(masked):
    layer = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True)
    on_cpu = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    batch, mask = torch.randn(2, 512, 32), torch.rand(2, 512) > 0.8 if masked else None
    run = partial(copy.deepcopy(on_cpu).cuda(), batch.cuda(), None, mask.cuda() if masked else None)
    assert_same(run(), on_cpu(batch, None, mask))
    least = 2 * 4 * 512 * 512 * 4 if masked else 2 * 512 * 256 * 4
    assert least < held_by(run)[0] < 2.5 * least


@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_multi_head_attentions_fast_path(need_weights):
    on_cpu, batch = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 512, 32)
    run = partial(copy.deepcopy(on_cpu).cuda(), *[batch.cuda()] * 3, need_weights=need_weights)
    assert_same(run(), on_cpu(batch, batch, batch, need_weights=need_weights))
    assert (held_by(run)[0] > 8 * MIB) == need_weights


@pytest.mark.parametrize("dtype", [BF16, FLOAT, torch.float64])
@pytest.mark.parametrize(
    ("shape", "weighted"), [([64], True), ([8, 64], False), ([4, 8, 64], True)]
)
def test_rms_norm_keeps_one_number_for_each_row(dtype, shape, weighted):
    def run(rows, weight=None):
        return torch.rms_norm(rows, shape, weight)

    shapes = [(4, 8, 64), shape][: 1 + weighted]
    tensors = [torch.randn(each).to(dtype).requires_grad_() for each in shapes]
    on_gpu = moved(tensors)
    assert_same(with_gradients(run, on_gpu), with_gradients(run, tensors))
    rows = tensors[0].numel() // torch.Size(shape).numel()
    assert held_by(lambda: run(*on_gpu)) == [tensors[0].nbytes + rows * max(4, dtype.itemsize)] * 2


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_from_float16_makes_no_float32_copy(softmax):
    run = partial(softmax, dim=1, dtype=FLOAT)
    tensors = [torch.randn(16, 64).half().requires_grad_()]
    (x,) = moved(tensors)
    assert_same(with_gradients(run, [x]), with_gradients(run, tensors))
    assert held_by(lambda: run(x))[0] == 4 * KIB
    output = run(x)
    gradient = torch.ones_like(output)
    assert held_by(lambda: torch.autograd.grad(output, x, gradient))[0] == 2 * KIB


def test_dropout_keeps_one_byte_for_each_element():
    x = torch.ones(KIB, device="cuda", requires_grad=True)
    assert held_by(lambda: nn.functional.dropout(x)) == [5 * KIB] * 2


@pytest.mark.parametrize(("options", "copies"), [({}, 1), ({"fused": True}, 0)])
def test_adam_makes_one_copy_of_the_parameters_unless_it_is_fused(options, copies):
    parameters = [torch.ones(KIB, device="cuda", requires_grad=True) for _ in range(8)]
    sum(parameters).sum().backward()
    optimizer = torch.optim.Adam(parameters, **options)
    optimizer.step()
    assert held_by(optimizer.step) == [copies * 32 * KIB, 0]
