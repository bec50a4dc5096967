"""Books the copies and syncs that a probe has seen, with their cause and their source line."""

import functools
from typing import NamedTuple

import torch

from obsrt import sites
from obsrt.ledger import Durations, Ledger, count
from obsrt.messages import harmless
from obsrt.placement.copies import placement_site
from obsrt.snapshot import MAX_SITE_ROWS, CopyKey, Route, Site, SyncKey, Tally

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


class _CopyRows(NamedTuple):
    copies: Tally
    durations: Durations
    syncs: Tally | None


class Transfers:
    """In both methods, `op` is the op that the program called."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Naming devices and building keys costs more than a small copy, so it is done once a line.
        self._copy_rows = functools.lru_cache(MAX_SITE_ROWS)(self._find_copy_rows)
        self._sync_row = functools.lru_cache(MAX_SITE_ROWS)(self._find_sync_row)

    @harmless
    def copied(
        self, op: str, src: torch.Tensor, dst: torch.Tensor, seconds: float, wait: float | None
    ) -> None:
        """`wait` is how long the copy waited for earlier work, or None if it did not block."""
        placed = placement_site()
        site = placed or sites.current_site()
        rows = self._copy_rows(op, src.device, dst.device, site, bool(placed), wait is not None)
        count(rows.copies, dst.nbytes, seconds)
        rows.durations.observe(seconds)
        if rows.syncs:
            count(rows.syncs, 0, wait or 0.0)

    @harmless
    def synced(self, op: str, device: torch.device, seconds: float) -> None:
        count(self._sync_row(op, device, sites.current_site()), 0, seconds)

    def _find_copy_rows(
        self, op: str, src: torch.device, dst: torch.device, site: Site, placed: bool, blocks: bool
    ) -> _CopyRows:
        cause = "placement" if placed else "explicit" if op in _COPYING_OPS else "implicit"
        route = Route(str(src), str(dst))
        return _CopyRows(
            self._ledger.copies.row(CopyKey(*route, cause, site)),
            self._ledger.copy_durations.row(route),
            self._sync_row(op, src if dst.type == "cpu" else dst, site) if blocks else None,
        )

    def _find_sync_row(self, op: str, device: torch.device, site: Site) -> Tally:
        return self._ledger.syncs.row(SyncKey(op, str(device), site))
