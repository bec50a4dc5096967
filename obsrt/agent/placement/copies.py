"""Copies that a policy makes, marked so that they are told from the program's own."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from obsrt.agent.slow_path import on_slow_path, slow_path
from obsrt.record import sites
from obsrt.record.keys import Site

_SITE_KEY = "obsrt.placement_site"


class _Placing(threading.local):
    site: Site | None = None


_placing = _Placing()


@contextlib.contextmanager
def _placing_for(site: Site) -> Iterator[None]:
    _placing.site = site
    try:
        with on_slow_path():
            yield
    finally:
        _placing.site = None


def copy_to(tensor: torch.Tensor, device: torch.device, site: Site) -> torch.Tensor:
    """Always blocking: the op may read a download at once."""
    with _placing_for(site):
        copy = tensor.to(device)
    _mark_gradient(copy, site)
    return copy


def _mark_gradient(copy: torch.Tensor, site: Site) -> None:
    node: Any = copy.grad_fn
    if node is not None:
        node.metadata[_SITE_KEY] = site  # its gradient crosses back for the same reason
        slow_path.in_backward = 1


def write_back(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each of the program's tensors what the op wrote to its copy."""
    with _placing_for(site := sites.current_site()):
        for original, copy in pairs:
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            if not (copy.is_inference() or copy._version):
                # Running statistics, whose update autograd must not see: it may have saved them.
                original.data.copy_(copy.detach())
                continue
            original.copy_(copy)
            if torch.is_grad_enabled():
                _mark_gradient(original if original._base is None else original._base, site)


def placement_site() -> Site | None:
    """The line for which a policy makes the copy now under way, if a policy makes it."""
    if _placing.site is not None:
        return _placing.site
    node: Any = torch._C._current_autograd_node()
    site: Site | None = node.metadata.get(_SITE_KEY) if node is not None else None
    return site
