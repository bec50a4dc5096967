"""A living process at one moment, and what its stacks say of it."""

import ast
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from obsrt.record import sites, sources
from obsrt.record.figures import Waiting
from obsrt.record.keys import UNKNOWN_SITE, GroupKey, Site, UnderWayKey
from obsrt.record.rank_lists import spelled
from obsrt.record.stack_buffer import GAP, Thread

_MAX_NAMES = 8


@dataclass(frozen=True, eq=False)
class ProcessState:
    pid: int
    parent: int
    rank: str
    is_stopped: bool
    is_busy: bool  # it or its children have lately used the CPU
    threads: tuple[Thread, ...]
    age: float  # of what is known of its threads, in seconds
    steps: int
    step_callers: tuple[Site, ...]  # the lines from which an optimizer has stepped
    started: Mapping[GroupKey, int]
    under_way: Mapping[UnderWayKey, Waiting]

    @property
    def is_worker(self) -> bool:
        """Of a loader."""
        return any(
            frame.function == "_worker_loop" and frame.file.endswith("/data/_utils/worker.py")
            for thread in self.threads[:1]
            for frame in thread.frames
        )

    @property
    def takes_part(self) -> bool:
        """Unlike a launcher or a worker."""
        return bool(self.steps or self.started or self.under_way) and not self.is_worker

    @property
    def name(self) -> str:
        if self.rank and self.takes_part:
            return f"rank {self.rank}"
        kind = "loader worker" if self.is_worker else "process"
        return f"{kind} {self.pid}" + (f" of rank {self.rank}" if self.rank else "")

    @functools.cached_property
    def working(self) -> Thread | None:
        """A thread that is in a marked step, in a loop that has made steps, or in a loader."""
        loops = [each for caller in self.step_callers for each in _loops_around(caller)]
        for thread in self.threads:
            is_in_loop = any(
                frame.file == file and frame.line in lines
                for frame in thread.frames
                for file, lines in loops
            )
            if thread.is_marked or is_in_loop or (self.step_callers and thread.phase == "data"):
                return thread
        return None

    @property
    def thread(self) -> Thread | None:
        """The one that speaks for the process."""
        return self.working or next(iter(self.threads), None)

    @property
    def site(self) -> Site:
        site = UNKNOWN_SITE
        for frame in self.thread.frames if self.thread else ():
            site = site if frame == GAP else sites.site_under(site, frame)
        return site

    @property
    def collective(self) -> tuple[UnderWayKey, Waiting] | None:
        """The oldest that is under way."""
        return max(self.under_way.items(), key=lambda each: each[1].seconds, default=None)


@functools.lru_cache(maxsize=4096)
def _loops_around(site: Site) -> list[tuple[str, range]]:
    return [(site.file, lines) for lines in _loops_in(site.file) if site.line in lines]


@functools.lru_cache(maxsize=256)
def _loops_in(file: str) -> list[range]:
    try:
        nodes = ast.walk(ast.parse("".join(sources.lines_of(file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    loops = (each for each in nodes if isinstance(each, ast.For | ast.AsyncFor | ast.While))
    return [range(each.lineno, (each.end_lineno or 0) + 1) for each in loops]


def ranks_named(ranks: Iterable[str]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    known = set(ranks)
    names = spelled((int(each) for each in known if each.isdecimal()), ", ").split(", ")
    names = [*filter(None, names), *sorted(each for each in known if not each.isdecimal())]
    return f"rank{'s' * (len(known) > 1)} {_listed(names)}"


def named(processes: Iterable[ProcessState]) -> str:
    ranks: list[str] = []
    others: list[str] = []
    for each in processes:
        if each.rank and each.takes_part:
            ranks.append(each.rank)
        else:
            others.append(each.name)
    return _listed([*([ranks_named(ranks)] if ranks else []), *dict.fromkeys(others)])


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (" and more" if names[_MAX_NAMES:] else "")


def line_named(site: Site) -> str:
    if site == UNKNOWN_SITE:
        return "an unknown line"
    return f"{site.label} from {site.caller.label}" if site.caller else site.label


def collective_named(key: UnderWayKey, waiting: Waiting) -> str:
    """`all_reduce at train.py:12 (number 40 of process group 0)`."""
    name = f"backward's {key.collective}" if key.in_backward else key.collective
    if key.is_paired:
        other = f"rank {key.peer}" if key.peer else "any rank"
        way = "to" if key.collective == "send" else "from"
        return f"{name} {way} {other} at {line_named(key.site)}"
    number = f"number {waiting.sequence:,} of process group {key.process_group}"
    return f"{name} at {line_named(key.site)} ({number})"
