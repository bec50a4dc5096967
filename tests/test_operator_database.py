"""PyTorch's own op samples, scattered over devices under `silent`, give the CPU's results."""

import itertools
import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

SLICE = 60
SAMPLES = 6
# Uninitialised results, CUDA-only kernels, a layout that is not simulated, and reads past a view.
LEFT_OUT = ("empty", "jiterator", "to_sparse", "partial_views")


def call(op, sample, gpu, on_gpu):
    """The op's result, and its arguments afterwards, which shows any undeclared write."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    for position in positions:
        leaves[position] = leaves[position].clone()
    for position in positions[on_gpu]:
        leaves[position] = leaves[position].to(gpu)
    first, args, kwargs = tree_unflatten(leaves, structure)
    torch.manual_seed(0)
    return op(first, *args, **kwargs), [leaves[position] for position in positions]


@pytest.mark.filterwarnings("ignore")
def test_scattered_samples_give_the_cpus_results(watch, kind, request):
    if kind != "sim":
        pytest.skip("CUDA's kernels draw and round differently")
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [
        op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu")
        and not any(word in op.full_name for word in LEFT_OUT)
    ]
    if not request.config.getoption("--all-ops"):
        ops = [op for op in ops if "norm" in op.name] + random.Random(0).sample(ops, SLICE)
    cases = [
        (op, sample, call(op, sample, "cpu", slice(0)))
        for op in ops
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), SAMPLES)
        if getattr(sample.input, "layout", torch.strided) == torch.strided
    ]
    with watch(policy="silent"):
        for (op, sample, expected), on_gpu in itertools.product(
            cases, [slice(None), slice(1), slice(1, None)]
        ):
            torch.testing.assert_close(
                call(op, sample, "sim:0", on_gpu),
                expected,
                check_device=False,
                equal_nan=True,
                rtol=1e-3,
                atol=1e-4,
                msg=lambda text, op=op: f"{op.full_name}: {text}",
            )
