"""The summary that is printed when a program ends."""

from collections import defaultdict
from collections.abc import Sequence

from obsrt import sites
from obsrt.snapshot import Snapshot, Tally
from obsrt.text import duration, size, table

TOP = 5


def summary(snapshot: Snapshot) -> str:
    calls = sum(row.count for row in snapshot.ops.values())
    head = f"{calls:,} ops in {duration(snapshot.seconds)} ({snapshot.build.probe} probe)"
    if steps := snapshot.steps.count:
        head += f"; {steps:,} steps of {duration(snapshot.steps.seconds / steps)}"
    return "\n".join([head, *_ops(snapshot), *_copies(snapshot), *_lines(snapshot)])


def _ops(snapshot: Snapshot) -> list[str]:
    ranked = sorted(snapshot.ops.items(), key=lambda item: -item[1].seconds)[:TOP]
    rows = [
        (*key, f"{row.count:,}", duration(row.seconds), duration(row.seconds / row.count))
        for key, row in ranked
        if row.count
    ]
    return _section(("top ops", "device", "calls", "host time", "mean"), rows, "<<>>>")


def _copies(snapshot: Snapshot) -> list[str]:
    totals: dict[tuple[str, str], Tally] = defaultdict(Tally)
    for key, row in snapshot.copies.items():
        total = totals[f"{key.src} -> {key.dst}", key.cause]
        total.calls += row.calls
        total.bytes += row.bytes
        total.seconds += row.seconds
    ranked = sorted(totals.items(), key=lambda item: -item[1].bytes)[: 2 * TOP]
    rows = [(*key, f"{row.calls:,}", size(row.bytes), duration(row.seconds)) for key, row in ranked]
    return _section(("copies", "cause", "count", "bytes", "host time"), rows, "<<>>>")


def _lines(snapshot: Snapshot) -> list[str]:
    faults = [("placement error", *item) for item in snapshot.errors.items()]
    faults += [("placement warning", *item) for item in snapshot.warnings.items()]
    rows = [
        (key.site.label, kind, f"{row.calls:,}", sites.source(key.site))
        for kind, key, row in faults[: 2 * TOP]
    ]
    return _section(("lines at fault", "what", "count", "source"), rows, "<<><")


def _section(header: tuple[str, ...], rows: Sequence[Sequence[str]], align: str) -> list[str]:
    return ["", *table([header, *rows], align)] if rows else []
