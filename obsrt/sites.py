"""Finds the source line that is responsible for the running op."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum
from types import FrameType

from obsrt.installed import find_torch
from obsrt.snapshot import UNKNOWN_SITE, Site
from obsrt.text import printable

_PACKAGE = os.path.dirname(__file__) + os.sep
DEMO_PROGRAM = _PACKAGE + os.path.join("programs", "demo_train.py")


class _Owner(Enum):
    RUNTIME = "torch, obsrt or the standard library"
    LIBRARY = "an installed package"
    USER = "anything else"


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> _Owner:
    if file == DEMO_PROGRAM:
        return _Owner.USER
    if file.startswith((_PACKAGE, f"{find_torch().root}{os.sep}", "<frozen ")):
        return _Owner.RUNTIME
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
        return _Owner.LIBRARY
    if file.startswith(sysconfig.get_path("stdlib") + os.sep):
        return _Owner.RUNTIME
    return _Owner.USER


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _site_of(frame: FrameType | None) -> Site | None:
    library: Site | None = None
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner is _Owner.USER:
            site = Site(code.co_filename, frame.f_lineno, code.co_name)
            return library._replace(caller=site) if library else site
        if owner is _Owner.LIBRARY and library is None:
            library = Site(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return library


def current_site() -> Site:
    """The nearest frame outside torch, obsrt and the standard library."""
    return _site_of(sys._getframe(1)) or _backward_site() or UNKNOWN_SITE


def _backward_site() -> Site | None:
    """Autograd's device threads have no frames, but their caller is waiting in `backward()`."""
    waiting = {
        _site_of(frame)
        for frame in sys._current_frames().values()
        if frame.f_code.co_name == "_engine_run_backward"
    }
    return waiting.pop() if len(waiting) == 1 else None


def source(site: Site) -> str:
    return linecache.getline(site.file, site.line).strip()


def describe(site: Site) -> list[str]:
    """`at train.py:42, in step:  logits = model(batch)`, and the user's line under a library's."""

    def line(word: str, site: Site) -> str:
        where = f"{word} {site.label}" + (f", in {site.function}" if site.function else "")
        code = source(site)
        return printable(f"{where}:  {code}" if code else where)

    return [line("at", site), *([line("from", site.caller)] if site.caller else [])]
