"""Books the copies and syncs that a probe has seen, with their cause and their source line."""

import torch

from obsrt import sites
from obsrt.ledger import Ledger
from obsrt.messages import harmless
from obsrt.placement.copies import placement_site
from obsrt.snapshot import CopyKey, Route, SyncKey

SYNCING_OPS = tuple(
    f"aten::{name}"
    for name in """
        _local_scalar_dense equal nonzero nonzero.out masked_select masked_select.out
        _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
        repeat_interleave.Tensor bincount
    """.split()
)
"""Ops whose CUDA kernel waits for the device, to read a value or to size its result."""

_COPYING_OPS = frozenset(
    f"aten::{name}" for name in ("to", "_to_copy", "type_as", "copy_", "copy", "_foreach_copy_")
)


class Transfers:
    """In both methods, `op` is the op that the program called."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @harmless
    def copied(
        self, op: str, src: torch.Tensor, dst: torch.Tensor, seconds: float, wait: float | None
    ) -> None:
        """`wait` is how long the copy waited for earlier work, or None if it did not block."""
        site = placement_site()
        cause = "placement" if site else "explicit" if op in _COPYING_OPS else "implicit"
        site = site or sites.current_site()
        route = Route(str(src.device), str(dst.device))
        self._ledger.copies.add(CopyKey(*route, cause, site), nbytes=dst.nbytes, seconds=seconds)
        self._ledger.copy_durations.observe(route, seconds)
        if wait is not None:
            device = route.src if dst.is_cpu else route.dst
            self._ledger.syncs.add(SyncKey(op, device, site), seconds=wait)

    @harmless
    def synced(self, op: str, device: torch.device, seconds: float) -> None:
        self._ledger.syncs.add(SyncKey(op, str(device), sites.current_site()), seconds=seconds)
