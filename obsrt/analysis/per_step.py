"""What a step does, without set-up and one-offs, so that runs of different lengths compare."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from obsrt.analysis.finding import line_at
from obsrt.analysis.results import PerLine, PerStep, Stretch
from obsrt.analysis.run import is_set_up
from obsrt.record.figures import Tally
from obsrt.record.keys import SET_UP_STEPS, Site
from obsrt.record.quotes import Quotes
from obsrt.record.snapshot import Snapshot

COUNTS = {
    "copies": ("copies", "calls"),
    "copy_bytes": ("copies", "bytes"),
    "syncs": ("syncs", "calls"),
    "placement_warnings": ("warnings", "calls"),
}
"""The figures that are known for each line, with their table and its amount."""


def per_step(snapshot: Snapshot, quotes: Quotes) -> tuple[PerStep, list[PerLine]]:
    """The whole, and each line's part of it."""
    steps = snapshot.steps_ended
    ranks = max(1, sum(bool(part.steps_ended) for part in snapshot.ranks.values()))

    def loops(row: Tally) -> bool:
        recurs = row.last_step > row.first_step or (row.repeats > 0 and row.rounds > ranks)
        return steps <= ranks or (recurs and not is_set_up(row, steps // ranks))

    def each(rows: Iterable[Tally], amount: str) -> float:
        return float(sum(getattr(row, amount) for row in rows if loops(row)) / (steps or 1))

    lines: dict[Site, dict[str, Any]] = defaultdict(lambda: dict.fromkeys(COUNTS, 0.0))
    for name, (table, amount) in COUNTS.items():
        for key, row in getattr(snapshot, table).items():
            lines[key.site][name] += each([row], amount)
    waits = snapshot.data_waits.values()
    whole = PerStep(
        **{name: each(getattr(snapshot, x).values(), y) for name, (x, y) in COUNTS.items()},
        sync_wait_seconds=each(snapshot.syncs.values(), "seconds"),
        data_wait_seconds=each(waits, "seconds") if waits else None,
    )
    busy = ((site, counts) for site, counts in lines.items() if any(counts.values()))
    return whole, [PerLine(**line_at(site, quotes) | counts) for site, counts in busy]


def ops_per_step(history: Sequence[Stretch]) -> float | None:
    """The mean of all ranks' steps after set-up."""
    ranks: dict[str, list[Stretch]] = defaultdict(list)
    for entry in sorted(history, key=lambda entry: entry.ended):
        ranks[entry.rank].append(entry)
    # Each thread numbers its steps from 1, and a server may have a thread for each request.
    kept = [
        entry
        for entries in ranks.values()
        for index, entry in enumerate(entries)
        if index >= SET_UP_STEPS or entry.first > SET_UP_STEPS
    ]
    steps = sum(entry.steps for entry in kept)
    return sum(entry.ops for entry in kept) / steps if steps else None
