"""Turns a snapshot into the lines at fault, each with its cost and what to do."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from obsrt.analysis import failures, host, memory, pace, transfers
from obsrt.analysis.finding import Finding
from obsrt.analysis.recompiles import recompile_findings
from obsrt.analysis.run import Run
from obsrt.analysis.stall import stall_findings
from obsrt.analysis.verdict import ACTIVITY_WORDS
from obsrt.base.messages import harmless
from obsrt.record import sites
from obsrt.record.keys import OTHER_SITE, UNKNOWN_SITE, Site
from obsrt.record.snapshot import Snapshot

T = TypeVar("T")

WAIT_NOTE = (
    "Waiting is not all time to be saved: much of it is work that the device had to do anyway. "
    "A sync costs the gap that follows it."
)
ACCOUNTED_SHARE = 0.75  # in ops

_FAMILIES = (
    failures.out_of_memory_findings,
    failures.nonfinite_findings,
    memory.growth_findings,
    transfers.early_reads,
    recompile_findings,
    host.thread_findings,
    transfers.transfer_findings,
    host.gc_findings,
    pace.slowdowns,
    host.python_findings,
    host.cpu_op_findings,
)
_SYMPTOMS = ("slowdown", "slow_python", "cpu_op")
"""These give way to an earlier family's finding at the same line, if it has half their cost."""

_FIRST = (
    "stall",
    "placement_error",
    "out_of_memory",
    "nonfinite",
    "early_read",
    "memory_growth",
    "foreign_gpu",
)
"""These end a run or spoil its results, whatever they cost."""


def findings(snapshot: Snapshot) -> list[Finding]:
    """Each rank is judged alone. A finding that several have is told as on the worst of them."""
    runs = {rank: Run(part) for rank, part in (snapshot.ranks or {"": snapshot}).items()}
    late = list(pace.stragglers(runs))
    alike: dict[tuple[str, Site], dict[str, Finding]] = defaultdict(dict)
    foreign = list(memory.foreign_gpus(runs))
    for rank, run in runs.items():
        own = _of_one_rank(run, [each for each in late if rank in each.ranks])
        for found in (*own, *(each for each in foreign if rank in each.ranks)):
            known = alike[found.kind, found.site]
            known[rank] = max(found, known.get(rank, found), key=lambda each: each.seconds)
    merged = (_merged(each, len(runs.keys() - {""})) for each in alike.values())
    every = (*stall_findings(snapshot), *late, *merged)
    kept = (
        x
        for x in every
        # Whoever allows a line its sync has not asked for silence about its end.
        if x.kind == "out_of_memory" or not (x.site == OTHER_SITE or sites.is_allowed(x.site))
    )
    return ranked(kept, lambda x: (x.kind, x.site.caller, x.can_change, x.seconds))


def _of_one_rank(run: Run, known: list[Finding]) -> Iterable[Finding]:
    explained = defaultdict(float, {each.site: each.seconds for each in known})
    for family in _FAMILIES:
        own: list[Finding] = []
        _gather(own, family(run))
        for found in own:
            if found.kind not in _SYMPTOMS or explained[found.site] <= found.seconds / 2:
                explained[found.site] += found.seconds * (found.site != UNKNOWN_SITE)
                yield found


@harmless
def _gather(own: list[Finding], found: Iterable[Finding]) -> None:
    """A fault in one family leaves the others, and the rest of the summary."""
    own.extend(found)


def _merged(by_rank: Mapping[str, Finding], all_ranks: int) -> Finding:
    worst = max(by_rank.values(), key=operator.attrgetter("seconds"))
    ranks = sorted(filter(None, by_rank), key=lambda rank: (len(rank), rank))
    if 0 < len(ranks) < all_ranks:
        names = ", ".join(ranks[:4]) + (f" and {len(ranks) - 4} more" if ranks[4:] else "")
        worst = worst._replace(detail=f"{worst.detail}, on rank{'s' * bool(ranks[1:])} {names}")
    return worst._replace(ranks=tuple(ranks))


def ranked(found: Iterable[T], facts: Callable[[T], tuple[str, Any, bool, float]]) -> list[T]:
    """`facts` gives the kind, the caller, whether it can be changed, and the cost.

    Those under one of the user's calls into a library stay together, at the place of their sum.
    """
    groups: dict[tuple[int, bool, Any], list[T]] = defaultdict(list)
    for index, each in enumerate(sorted(found, key=lambda each: -facts(each)[3])):
        kind, caller, can_change, _ = facts(each)
        groups[(*_FIRST, kind).index(kind), not can_change, caller or index].append(each)
    order = sorted(groups, key=lambda key: (*key[:2], -sum(facts(x)[3] for x in groups[key])))
    return [each for key in order for each in groups[key]]


def none_found(anatomy: Mapping[str, Any] | None) -> str:
    """What can be said when there is no finding."""
    if not anatomy:
        return "No copy or sync is at fault. Where the rest of the time goes was not measured."
    rest = {name: x / anatomy["seconds"] for name, x in anatomy["activities"].items()}
    if rest.pop("ops") >= ACCOUNTED_SHARE:
        return "No line is at fault."
    most = max(rest, key=rest.__getitem__)
    return (
        f"No one line stands out, but {sum(rest.values()):.0%} of the time is not in ops; "
        f"{rest[most]:.0%} goes to {ACTIVITY_WORDS[most]}."
    )
