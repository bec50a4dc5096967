"""Gives copies and syncs their cause and their source line, and books the Python probe's."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from obsrt.agent.devices.cores import Cores
from obsrt.agent.events.listeners import tell
from obsrt.agent.events.origins import is_in_optimizer, note_origin
from obsrt.agent.events.waste import WasteDetector
from obsrt.agent.placement.copies import placement_site
from obsrt.base.cuda_kernels import WAIT, kernels_of
from obsrt.base.device_labels import label
from obsrt.base.messages import harmless
from obsrt.record import sites
from obsrt.record.keys import (
    MAX_SITE_ROWS,
    UNKNOWN_SITE,
    CopyKey,
    CrowdedKey,
    HostOpKey,
    Route,
    Site,
    SyncKey,
)
from obsrt.record.ledger import Book, Ledger

SYNCING_OPS = tuple(op for each in kernels_of() if WAIT in each.steps for op in each.ops)
"""Ops whose CUDA kernel waits where no dispatcher sees it. Each call counts as one sync."""

READING_OPS = ("aten::equal", "aten::repeat_interleave.Tensor", "aten::bincount")
"""Ops that count likewise on the Python probe, where a mode or a subclass hides their reads."""

SET_UP_OPS = frozenset(
    f"aten::{name}"
    for name in """
        to _to_copy type_as copy_ clone contiguous cat stack set_ set_data record_stream
        _has_compatible_shallow_copy_type _cudnn_rnn_flatten_weight is_pinned
        empty empty_like empty_strided new_empty zeros zeros_like ones ones_like full fill_ zero_
        normal_ uniform_ requires_grad_ item is_nonzero _local_scalar_dense resolve_conj resolve_neg
        detach detach_ alias lift_fresh view view_as reshape flatten t transpose permute as_strided
        slice select narrow unbind split split_with_sizes chunk squeeze squeeze_ unsqueeze
        unsqueeze_ expand
    """.split()
)
"""Ops that make, move or view a tensor, as loading a model does. Any other op is work."""

SLOW_HOST_OP_SECONDS = 500e-6
"""From here on, finding the line of a CPU op adds about 1% to it."""

_COPYING_OPS = frozenset(
    f"aten::{name}" for name in ("to", "_to_copy", "type_as", "copy_", "copy", "_foreach_copy_")
)


class Keys(NamedTuple):
    copy: CopyKey | None
    sync: SyncKey | None


@functools.lru_cache(MAX_SITE_ROWS)  # naming devices costs more than a small copy
def keys_of(
    op: str, src: torch.device, dst: torch.device, blocks: bool, site: Site, placed: bool
) -> Keys:
    """Of a copy, or of a sync alone if the two devices are one."""
    cause = "placement" if placed else "explicit" if op in _COPYING_OPS else "implicit"
    return Keys(
        CopyKey(label(src), label(dst), cause, site) if src != dst else None,
        SyncKey(op, label(src if dst.type == "cpu" else dst), site) if blocks else None,
    )


class Transfers:
    """In each method, `op` is the op that the program called."""

    def __init__(
        self, ledger: Ledger, is_loading: Callable[[], bool], on_gpu: Callable[[], None]
    ) -> None:
        self.any_copy = False
        self._ledger = ledger
        self._is_loading, self._on_gpu = is_loading, on_gpu
        self._waste = WasteDetector(ledger)
        self._cores: Cores | None = None
        self._may_be_crowded = False

    def note_copy(self) -> None:
        self.any_copy = True
        self._on_gpu()

    @harmless
    def copied(
        self,
        op: str,
        src: torch.Tensor,
        dst: torch.Tensor,
        seconds: float,
        wait: float | None,
        why: str,
    ) -> None:
        """`wait` is how long the copy waited for earlier work, or None if it did not block.

        `why` is the `kernel` of that wait's origin.
        """
        placed = placement_site()
        site = placed or sites.current_site()
        self.note_copy()
        with torch._C.DisableTorchFunction():
            copy, sync = keys_of(op, src.device, dst.device, wait is not None, site, bool(placed))
            self._book(self._ledger.copies, copy, dst.nbytes, seconds)
            self._ledger.copy_durations.row(copy and Route(*copy[:2])).observe(seconds)
            self._book(self._ledger.syncs, sync, 0, wait or 0.0)
            if sync:
                note_origin(self._ledger, sync, why)
            if src.is_cpu:
                self._waste.uploaded(src, site)
            elif dst.is_cpu:
                self._waste.downloaded(dst, site)

    @harmless
    def synced(self, op: str, device: torch.device, seconds: float, kernel: str = "") -> None:
        keys = keys_of(op, device, device, True, sites.current_site(), False)
        self._book(self._ledger.syncs, keys.sync, 0, seconds)
        if keys.sync:
            note_origin(self._ledger, keys.sync, kernel)

    def slow_on_host(self, op: str, seconds: float, threads: int = 1) -> bool:
        """A CPU op took long. Returns whether so many threads may be too many for the cores."""
        self._book_slow(op, seconds, threads)
        return self._may_be_crowded

    @harmless
    def _book_slow(self, op: str, seconds: float, threads: int) -> None:
        site = sites.current_site()
        if threads > 1:
            if self._cores is None or self._cores.pid != os.getpid():
                self._cores = Cores()
            self._may_be_crowded = self._cores.may_be_crowded(threads)
            if crowd := self._cores.crowd(threads):
                self._ledger.crowded_ops.row(CrowdedKey(op, site, *crowd)).count(0, seconds)
        # An optimizer keeps its counts of steps on the CPU, and offloaded state too, by design.
        if self.any_copy and site != UNKNOWN_SITE and not (self._is_loading() or is_in_optimizer()):
            self._ledger.slow_host_ops.row(HostOpKey(op, site)).count(0, seconds)

    def _book(self, book: Book, key: CopyKey | SyncKey | None, nbytes: int, seconds: float) -> None:
        if key:
            book.row(key).count(nbytes, seconds)
            tell(key)
