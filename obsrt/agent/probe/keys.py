"""The two dispatch keys that both probes use.

PyTorch reserves both for tests. They lie above autograd and autocast, so a kernel there sees
`aten::linear` rather than its parts, and a copy made there is differentiable.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

OP_KEY_NAME = "TESTING_ONLY_GenericMode"
"""Sees every op, and is excluded while one runs, so that its parts are not counted again."""

TRANSFER_KEY_NAME = "TESTING_ONLY_GenericWrapper"
"""On the Python probe, sees only copies and syncs, and stays on inside other ops."""

OP_KEY: Any = torch._C._parse_dispatch_key(OP_KEY_NAME)
TRANSFER_KEY: Any = torch._C._parse_dispatch_key(TRANSFER_KEY_NAME)


@functools.cache
def prepare() -> torch.library.Library:
    """Let everything that has no kernel for the keys pass through them."""
    # torch.cond and flex_attention dispatch in Python, and fail on a key that they do not know.
    for key in (OP_KEY, TRANSFER_KEY):
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(key)
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, TRANSFER_KEY_NAME)
    return library


def set_watched(watched: bool) -> None:
    """Turn the keys on or off for the calling thread."""
    for key in (OP_KEY, TRANSFER_KEY):
        torch._C._dispatch_tls_set_dispatch_key_included(key, watched)


def is_watched() -> bool:
    """Also inside an op, a subclass or a mode, where the keys are excluded."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(OP_KEY))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A block whose ops, on this thread, are obsrt's own."""
    was_watched = is_watched()
    try:
        set_watched(False)
        yield
    finally:
        if was_watched:
            set_watched(True)
