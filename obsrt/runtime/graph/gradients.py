"""The two kinds of node behind `Graph.add_gradients`. Autograd does the rest when they run.

So each backward op runs on the device of its forward op, and each copy is mirrored.
"""

from collections.abc import Sequence

import torch

from obsrt.agent.placement.copies import copy_to
from obsrt.record import sites


def watch(x: torch.Tensor) -> torch.Tensor:
    """A tensor that gradients can be taken for, and that the readers of `x` get instead."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def gradients(
    ys: Sequence[torch.Tensor],
    xs: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor | None],
    *,
    differentiable: bool = False,
    last: bool = False,
) -> tuple[torch.Tensor, ...]:
    site = sites.current_site()
    live = [(y, seed) for y, seed in zip(ys, seeds, strict=True) if y.requires_grad]
    if not live:  # a feed has cut every path
        return tuple(map(torch.zeros_like, xs))
    return torch.autograd.grad(
        [y for y, _ in live],
        xs,
        [torch.ones_like(y) if seed is None else copy_to(seed, y.device, site) for y, seed in live],
        retain_graph=not last,
        create_graph=differentiable,
        materialize_grads=True,
    )
