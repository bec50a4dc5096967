"""Finds the rows for a stack that the native probe has not seen yet. It then remembers them."""

import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from obsrt.agent.events.listeners import tell
from obsrt.agent.events.origins import note_origin
from obsrt.agent.events.transfers import Transfers, keys_of
from obsrt.agent.placement.copies import placement_site
from obsrt.agent.slow_path import slow_path
from obsrt.record import sites
from obsrt.record.keys import OTHER_SITE, EarlyReadKey, Route, Sign, SignKey, Site
from obsrt.record.ledger import Ledger

MAX_STACKS = 8192
"""Past so many, all are forgotten, and found again as they come."""

# In place of the id of the code whose frame decides a site. csrc/transfers.cpp has the same.
_WHOLE_STACK, _ASK_AGAIN = 0, -1


class Locations:
    """Each method is told its caller's arena, which may be an earlier session's."""

    def __init__(self, ledger: Ledger, transfers: Transfers, forget: Callable[[], None]) -> None:
        self._ledger, self._transfers, self._forget = ledger, transfers, forget
        self._codes: dict[int, CodeType] = {}  # held, so that no other gets a remembered address
        self._stacks = 0
        self._sites: dict[int, Site] = {}
        self._numbers: dict[Any, int] = {}
        self._count = itertools.count()

    def rows(
        self, arena: int, op: str, src: torch.device, dst: torch.device, blocks: bool, kernel: str
    ) -> list[int]:
        """As `Location` in csrc/thread.h, and then the deciding code. Empty with none."""
        is_ours = arena == self._ledger.arena.address
        return self._find(op, src, dst, blocks, kernel) if is_ours else []

    def sign_row(self, arena: int, site: int, sign: int) -> list[int]:
        """Its address, and whether that is for good."""
        if arena != self._ledger.arena.address:
            return [0, 0]
        return [*map(int, self._ledger.signs.native_row(SignKey([*Sign][sign], self._sites[site])))]

    def early_read(self, arena: int, op: str, download: int) -> None:
        if arena == self._ledger.arena.address:
            key = EarlyReadKey(op, sites.current_site(), self._sites[download])
            self._ledger.early_reads.row(key).count()

    def _find(
        self,
        op: str,
        src: torch.device,
        dst: torch.device,
        blocks: bool,
        kernel: str,
    ) -> list[int]:
        ledger, placed = self._ledger, placement_site() if src != dst else None
        site = placed or sites.current_site()
        copy, sync = keys = keys_of(op, src, dst, blocks, site, bool(placed))
        copies, has_copies = ledger.copies.native_row(copy) if copy else (0, True)
        syncs, has_syncs = ledger.syncs.native_row(sync) if sync else (0, True)
        durations = ledger.copy_durations.native_row(Route(*copy[:2]))[0] if copy else 0
        if copy:
            self._transfers.note_copy()
        if sync and has_syncs:
            note_origin(ledger, sync, kernel)
        for key in keys:
            if key:
                tell(key)
        site = site if copy and has_copies else OTHER_SITE  # which only signs of waste need
        number = self._number(site)
        self._sites[number] = site
        function = self._number((site.file, site.function))
        is_for_good = has_copies and has_syncs and not placed and not slow_path.blocks
        deciding = self._hold_stack() if is_for_good else _ASK_AGAIN
        return [copies, durations, syncs, number, function, site.line, deciding]

    def _number(self, value: object) -> int:
        return self._numbers.setdefault(value, next(self._count))

    def _hold_stack(self) -> int:
        codes, ends_in_users = sites.deciding_codes()
        if not codes:
            return _ASK_AGAIN
        self._stacks += 1
        if self._stacks > MAX_STACKS:
            self._forget()
            self._codes, self._stacks = {}, 0
        self._codes.update((id(code), code) for code in codes)
        return id(codes[-1]) if ends_in_users else _WHOLE_STACK
