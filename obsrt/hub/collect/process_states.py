"""Looks at the host's living processes, through their arenas and through /proc."""

import os
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from obsrt.analysis.process_state import ProcessState
from obsrt.base.settings import Settings
from obsrt.hub.collect.processes import Living, is_stopped, stat_of
from obsrt.record import stack_buffer
from obsrt.record.rows import Reader, Rows, tables_of

TABLES = ("steps_ended", "step_callers", "collectives_started", "collectives_under_way")


class Reading(NamedTuple):
    process: Living
    rows: Rows  # of TABLES, at least

    @classmethod
    def at(cls, process: Living) -> "Reading":
        return cls(process, Reader(process.arena, TABLES).rows())


def in_order(processes: list[Living]) -> list[Living]:
    return sorted(processes, key=lambda each: (len(each.rank), each.rank, each.pid))


def state_of(look: Reading, is_busy: bool = False, not_before: float = 0.0) -> ProcessState:
    """A running process's stacks from before `not_before` are left out."""
    process, stat = look.process, stat_of(look.process.pid)
    tables: dict[str, Any] = tables_of(look.rows, Settings())
    seen, stopped = stack_buffer.read(process.arena), is_stopped(process.pid)
    if seen and seen.at < not_before and not stopped:
        seen = None
    return ProcessState(
        pid=process.pid,
        parent=int(stat[1]) if stat else 0,
        rank=process.rank,
        is_stopped=stopped,
        is_busy=is_busy,
        threads=seen.threads if seen else (),
        age=time.monotonic() - seen.at if seen else 0.0,
        steps=tables.get("steps_ended", 0),
        step_callers=tuple(tables.get("step_callers", ())),
        started=tables.get("collectives_started", {}),
        under_way=tables.get("collectives_under_way", {}),
    )


class Use(NamedTuple):
    seconds: float
    is_runnable: bool  # which shows work even on a host that is too crowded to give it a core


def cpu_use(pids: Collection[int]) -> dict[int, Use]:
    """Of each, with those of its descendants that are not among them, such as a compiler."""
    stats = {int(x): stat_of(int(x)) for x in os.listdir("/proc") if x.isdecimal()}
    stats.pop(os.getpid(), None)  # the hub descends from a program that is a container's first
    children: dict[int, list[int]] = defaultdict(list)
    for pid, stat in stats.items():
        if stat and pid not in pids:
            children[int(stat[1])].append(pid)
    uses = {}
    for pid in pids:
        family = [pid]
        for each in family:
            family += children.pop(each, ())
        own = [stats[each] for each in family if stats.get(each)]
        ticks = sum(int(x) for stat in own for x in stat[11:15])  # with their ended children's
        uses[pid] = Use(ticks / os.sysconf("SC_CLK_TCK"), any(stat[0] == b"R" for stat in own))
    return uses
