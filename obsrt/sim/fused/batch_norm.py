"""The parts of `SyncBatchNorm`, between which the ranks exchange their statistics."""

import torch
from torch import Tensor

from obsrt.sim.fused.kernel import Kernels, check_devices, host, placed


def _channels_last(tensor: Tensor) -> Tensor:
    """On the host, and in the precision of the statistics."""
    return host(tensor).movedim(1, -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _like(batch: Tensor, values: Tensor) -> Tensor:
    result = torch.empty_like(batch)
    host(result).copy_(values.movedim(-1, 1))
    return result


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_channels_last(batch).flatten(0, -2), 0, correction=0)
    return placed(mean, batch), placed((variance + eps).rsqrt(), batch)


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    inverses: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    check_devices(batch, means, inverses, running_mean, running_variance, counts)
    means, counts = host(means), host(counts).to(means.dtype)
    total = counts.sum()
    mean = counts @ means / total
    squares = counts @ (host(inverses) ** -2 - eps + (means - mean) ** 2)
    for running, new in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            host(running).lerp_(new.to(running.dtype), momentum)
    return placed(mean, batch), placed((squares / total + eps).rsqrt(), batch)


def _normalize(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    eps: float,
) -> Tensor:
    check_devices(batch, weight, bias, mean, inverse)
    scaled = (_channels_last(batch) - host(mean)) * _gain(inverse, weight)
    return _like(batch, scaled if bias is None else scaled + host(bias))


def _gain(inverse: Tensor, weight: Tensor | None) -> Tensor:
    return host(inverse) if weight is None else host(inverse) * host(weight)


def _backward_sums(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> tuple[Tensor, ...]:
    flowing = _channels_last(gradient).flatten(0, -2)
    centred = _channels_last(batch).flatten(0, -2) - host(mean)
    plain, along = flowing.sum(0), (flowing * centred).sum(0)
    dtype = (mean if weight is None else weight).dtype
    sums = plain, along, (along * host(inverse)).to(dtype), plain.to(dtype)
    return tuple(placed(each, batch) for each in sums)


def _backward(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    along: Tensor,
    counts: Tensor,
) -> Tensor:
    centred = _channels_last(batch) - host(mean)
    shared = (host(plain) + centred * host(inverse) ** 2 * host(along)) / host(counts).sum()
    return _like(batch, (_channels_last(gradient) - shared) * _gain(inverse, weight))


KERNELS: Kernels = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
