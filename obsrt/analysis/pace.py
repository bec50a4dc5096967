"""Findings from comparing steps: a rank's with the others', and late ones with early ones."""

import bisect
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

from obsrt.analysis.finding import Finding
from obsrt.analysis.run import LEAST_WINDOW, Run
from obsrt.analysis.stacks import standing_out
from obsrt.analysis.verdict import ACTIVITY_WORDS, PHASE_WORDS
from obsrt.base.text import duration
from obsrt.record.history import Steps
from obsrt.record.keys import ACTIVITIES, PHASES, Site

LEAST_SECONDS = 5e-3
"""For each step. Less may be the machine's noise."""

STRAGGLER_SHARE = 0.25  # of its step
SLOWDOWN_FACTOR = 1.5
LEAST_STEPS = 2 * LEAST_WINDOW
_WAITING = ("collectives", "syncs")  # on a GPU, the wait for other ranks shows at the next sync


def _usual(history: Sequence[Steps], figure: Callable[[Steps], float]) -> float:
    """The median step's, so that one-offs count for nothing."""
    return statistics.median(figure(steps) / steps.steps for steps in history)


def _busy(steps: Steps, phase: str) -> float:
    times = steps.times[PHASES.index(phase) * len(ACTIVITIES) :]
    return sum(
        x for name, x in zip(ACTIVITIES, times, strict=False) if name not in (*_WAITING, "obsrt")
    )


def stragglers(ranks: Mapping[str, Run]) -> Iterator[Finding]:
    runs = {
        rank: run
        for rank, run in ranks.items()
        if rank and run.snapshot.collective_wait and len(run.history) >= LEAST_WINDOW
    }
    busy = {
        rank: {phase: _usual(run.history, lambda x: _busy(x, phase)) for phase in PHASES}  # noqa: B023
        for rank, run in runs.items()
    }
    if len(runs) < 2:
        return
    rank = max(runs, key=lambda each: sum(busy[each].values()))
    run, others = runs[rank], [each for each in runs if each != rank]
    excess = {
        x: busy[rank][x] - statistics.median(busy[each][x] for each in others) for x in PHASES
    }
    late, phase = sum(excess.values()), max(PHASES, key=excess.__getitem__)
    step = _usual(run.history, lambda steps: steps.seconds)
    waits = [
        _usual(runs[x].history, lambda y: sum(y.activities[z] for z in _WAITING)) for x in others
    ]
    if late < max(LEAST_SECONDS, STRAGGLER_SHARE * step) or statistics.median(waits) < late / 2:
        return
    own, *theirs = (_lines(runs[each]) for each in (rank, *others))
    more = {at: x - statistics.median(each.get(at, 0) for each in theirs) for at, x in own.items()}
    yield Finding(
        "straggler",
        "One rank keeps the others waiting",
        standing_out(more, late),
        f"rank {rank} works {duration(late)} longer than the others in a step of {duration(step)}, "
        f"most of that in {PHASE_WORDS[phase]}",
        "All ranks go at its pace. Give each the same work: even out the batches, and take what "
        "one rank alone does out of the step. If their work is the same, check its cores and GPU.",
        late,
        ranks=(rank,),
    )


def _lines(run: Run) -> dict[Site, float]:
    return run.stacks.by_site(lambda sampled: run.each_timed(sampled.own_seconds))


def slowdowns(run: Run) -> Iterator[Finding]:
    """Each model is compared with itself alone, as in a search over their sizes."""
    starts = sorted(row.first_step for row in run.snapshot.models.values())
    for _, own in groupby(run.history, lambda steps: bisect.bisect_left(starts, steps.first)):
        yield from _slowdown(run, list(own))


def _slowdown(run: Run, history: list[Steps]) -> Iterator[Finding]:
    steps = sum(each.steps for each in history)
    if steps < LEAST_STEPS:
        return
    start = history[0].first
    early = [each for each in history if each.first < start + steps // 5]
    late = [each for each in history if each.first + each.steps > start + steps - steps // 5]
    before, after = (_usual(part, lambda x: x.programs_seconds) for part in (early, late))
    # A busy machine slows many steps, but hardly all of them.
    quickest = min(each.programs_seconds / each.steps for each in late)
    if quickest < SLOWDOWN_FACTOR * before or after - before < LEAST_SECONDS:
        return

    def growth(figure: Callable[[Steps], float]) -> float:
        return _usual(late, figure) - _usual(early, figure)

    quick = [x for x in history if x.programs_seconds / x.steps < before + (after - before) / 4]
    since = quick[-1].first + quick[-1].steps - 1
    detail = f"from {duration(before)} to {duration(after)}, since step {since:,}"
    if run.accounted:
        phase = max(PHASES, key=lambda name: growth(lambda x: x.phases[name]))
        activity = max(ACTIVITIES, key=lambda name: growth(lambda x: x.activities[name]))
        detail += f"; what grew most is {ACTIVITY_WORDS[activity]}, in {PHASE_WORDS[phase]}"
    ops = [_usual(part, lambda x: x.ops) for part in (early, late)]
    if ops[1] >= SLOWDOWN_FACTOR * ops[0] > 0:
        detail += f"; its ops went from {ops[0]:,.0f} to {ops[1]:,.0f}"
    middle = start + steps / 2
    trends = run.stacks.by_site(lambda x: x.own_moment - x.own_seconds * middle)
    yield Finding(
        "slowdown",
        "Steps have become slower",
        standing_out(trends),
        detail,
        "Look for what grows from step to step: a list or tensor that is added to, a graph that "
        "is kept without detach(), hooks that pile up, or longer inputs. If nothing does, "
        "something else is using the machine.",
        max(0, sum(each.programs_seconds for each in history) / steps - before),
    )
