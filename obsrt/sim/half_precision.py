"""Ops that CUDA runs on 16-bit floats and the CPU does not. Like CUDA's, they sum in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from obsrt.sim.fused.choice import HALVES
from obsrt.sim.fused.kernel import check_devices, host, placed, register

_OPS = ("avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")  # with `out_dtype`


def _widened(op: Any, first: Tensor, *rest: Any) -> Tensor:
    check_devices(first, *(each for each in rest if isinstance(each, Tensor)))
    is_half = first.dtype in HALVES

    def on_host(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return host(value).float() if is_half else host(value)

    computed = op(*map(on_host, (first, *rest)))
    result = first.new_empty_strided(computed.shape, computed.stride())
    host(result).copy_(computed)
    return result


def _product(op: Any, *arguments: Any, **scales: Any) -> Tensor:
    *operands, out_dtype = arguments
    *added, left, right = operands
    check_devices(*operands)
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, not {left.dtype} and {right.dtype}")
    if out_dtype != left.dtype and not (out_dtype == torch.float32 and left.dtype in HALVES):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if any(each.dtype not in (out_dtype, left.dtype) for each in added):
        raise RuntimeError("self dtype must match either out_dtype or the matrices' dtype")
    return placed(op(*(host(each).to(out_dtype) for each in operands), **scales), left)


def install() -> None:
    names = [name + suffix for name in _OPS for suffix in ("", "_backward")]
    register({name: partial(_widened, getattr(torch.ops.aten, name).default) for name in names})
    register({f"{name}.dtype": partial(_product, getattr(torch, name)) for name in _PRODUCTS})
