"""RMS normalization, which on CUDA keeps only its input and one number for each row."""

import torch
from torch import Tensor

from obsrt.sim.fused.kernel import Kernels, check_devices, host, placed


def _forward(
    rows: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    check_devices(rows, weight)
    rows = rows.contiguous()
    weight = None if weight is None else host(weight)
    normalized, inverse = torch.ops.aten._fused_rms_norm(host(rows), shape, weight, eps)
    return placed(normalized, rows), placed(inverse, rows)


def _backward(
    gradient: Tensor,
    rows: Tensor,
    shape: list[int],
    inverse: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    gradient, rows = gradient.contiguous(), rows.contiguous()
    inverse, of_rows, of_weight = host(inverse), None, None
    flowing, unit = host(gradient).to(inverse.dtype), host(rows) * inverse
    if wanted[0]:
        of_unit = flowing if weight is None else flowing * host(weight)
        along = (of_unit * unit).mean(list(range(-len(shape), 0)), keepdim=True)
        of_rows = placed(((of_unit - unit * along) * inverse).to(rows.dtype), rows)
    if wanted[1] and weight is not None:
        of_weight = placed((flowing * unit).sum_to_size(shape).to(weight.dtype), rows)
    return of_rows, of_weight


KERNELS: Kernels = {"_fused_rms_norm": _forward, "_fused_rms_norm_backward": _backward}
