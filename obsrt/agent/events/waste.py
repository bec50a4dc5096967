"""Looks at the tensors of each copy for signs that it was needless or slow.

This serves the Python probe; csrc/transfers.cpp does the same for the native one.
"""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from obsrt.record.keys import MAX_SITE_ROWS, Sign, SignKey, Site
from obsrt.record.ledger import Ledger

WORTH_PINNING_BYTES = 64 * 1024
"""Below this, pinning saves less than it costs."""

_REMEMBERED_UPLOADS = 4 * MAX_SITE_ROWS


class _Download(NamedTuple):
    site: Site
    shape: torch.Size
    storage: StorageWeakRef
    round: int


class _Thread(threading.local):
    download: _Download | None = None  # if that was the thread's last copy


class WasteDetector:
    """Storages are known by weak references, which keep an address from being used again."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._thread = _Thread()
        self._uploads: dict[int, tuple[StorageWeakRef, Any]] = {}

    def downloaded(self, dst: torch.Tensor, site: Site) -> None:
        storage = StorageWeakRef(dst.untyped_storage())
        self._thread.download = _Download(site, dst.shape, storage, self._ledger.arena.round)

    def uploaded(self, src: torch.Tensor, site: Site) -> None:
        for key in self._signs(src, site):
            self._ledger.signs.row(key).count(src.nbytes)

    def _signs(self, src: torch.Tensor, site: Site) -> Iterator[SignKey]:
        storage = src.untyped_storage()
        download, self._thread.download = self._thread.download, None
        if download and self._returns(download, src, storage, site):
            yield from (SignKey(Sign.ROUND_TRIP, each) for each in {download.site, site})
        elif self._is_unchanged(src, storage):
            yield SignKey(Sign.UNCHANGED, site)
        if src.nbytes >= WORTH_PINNING_BYTES and not src.is_pinned():
            yield SignKey(Sign.UNPINNED, site)

    def _returns(self, download: _Download, src: torch.Tensor, storage: Any, site: Site) -> bool:
        """The same bytes, or what the same function made of them: NumPy leaves no better trace."""
        if download.round != self._ledger.arena.round:
            return False
        here, there = site, download.site
        return download.storage.cdata == storage._cdata or (
            download.shape == src.shape
            and (here.file, here.function) == (there.file, there.function)
            and here.line >= there.line
        )

    def _is_unchanged(self, src: torch.Tensor, storage: Any) -> bool:
        # Writes through NumPy or in inference mode leave no trace, so nothing can be said.
        if not storage.resizable() or src.is_inference():
            return False
        content = (src._version, src.storage_offset(), src.shape)
        known = self._uploads.get(storage._cdata)
        if known and known[1] == content:
            return True
        if len(self._uploads) >= _REMEMBERED_UPLOADS:
            self._uploads.clear()
        self._uploads[storage._cdata] = StorageWeakRef(storage), content
        return False
