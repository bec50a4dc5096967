"""The lines and modules behind the numbers that csrc/inspect.cpp gives to ops."""

import json
import sys
from types import CodeType
from typing import NamedTuple

from obsrt.base.thread_state import stack
from obsrt.record import sites
from obsrt.record.keys import UNKNOWN_SITE, Site

MAX_ORIGINS = 2**16


class Origin(NamedTuple):
    site: Site = UNKNOWN_SITE
    module: str = ""


class Origins:
    def __init__(self) -> None:
        self._known = [Origin()]
        self._codes: dict[int, CodeType] = {}  # the probe knows a stack by their addresses

    def add(self, module: str) -> int:
        """For the calling stack. `module` is its path and kind in JSON, or empty."""
        if len(self._known) >= MAX_ORIGINS:
            return 0
        self._codes.update((id(each.f_code), each.f_code) for each in stack(sys._getframe()))
        path, kind = json.loads(f"[{module}]") or ("", "")
        origin = Origin(sites.current_site(), path if path == kind else f"{path} ({kind})")
        self._known.append(origin)
        number = len(self._known) - 1
        while self._known[number] is not origin:  # another thread came between
            number -= 1
        return number

    def __getitem__(self, number: int) -> Origin:
        return self._known[number if number < len(self._known) else 0]
