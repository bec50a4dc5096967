"""The tables of the live view."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from obsrt.analysis.findings import findings, none_found
from obsrt.analysis.process_state import line_named
from obsrt.record import sites
from obsrt.record.figures import Histogram
from obsrt.record.keys import MemoryKey, OpKey, Site
from obsrt.record.snapshot import Snapshot
from obsrt.record.statements import statement
from obsrt.views.live.history import ranks_of

Json = dict[str, Any]

MAX_MODULES = 200
_LASTING_SECONDS = 1  # of a collective; with less, a healthy job's would come and go
_SINCE_START = "Totals since the start, set-up included."


def _table(
    title: str, columns: str, rows: Iterable[Sequence[Any]], note: str, empty: str = ""
) -> Json:
    """A column is `name` for text or `name:unit`. Rows are sorted by the first with a unit.

    With no rows and nothing to say in `empty`, a table is not shown.
    """
    parsed = [column.partition(":") for column in columns.split(", ")]
    first = next(index for index, (*_, unit) in enumerate(parsed) if unit)
    return {
        "title": title,
        "columns": [{"name": name, "unit": unit or "text"} for name, _, unit in parsed],
        "rows": sorted(rows, key=lambda row: row[first], reverse=True),
        "note": note,
        "empty": empty,
    }


def count_tables(
    snapshot: Snapshot, anatomy: Json | None, start_up: Snapshot | None, with_source: bool
) -> Iterator[Json]:
    def where(site: Site) -> str:
        return f"{site.label} from {site.caller.label}" if site.caller else site.label

    def source(site: Site) -> str:
        return sites.source(site.caller or site) if with_source else ""

    def whole(site: Site) -> str:
        return statement(site.caller or site) if with_source else ""

    stepped = snapshot.steps_ended > 0
    faults = [
        (
            where(f.site) if f.site.line else "",
            f.title,
            # A stall has no cost for each step, and more to tell than a column holds.
            *(("", None) if f.kind == "stall" else (f.detail, f.seconds)),
            whole(f.site),
            f"{f.detail[0].upper()}{f.detail[1:]} {f.advice}" if f.kind == "stall" else f.advice,
        )
        for f in findings(snapshot)
    ]
    table = _table(
        "Lines at fault",
        f"Line, Fault, {'Each step' if stepped else 'In all'}, Cost:seconds, Source, Advice",
        (),
        "For each step." if stepped else "Totals, since no step has ended.",
        _long_wait(snapshot) or none_found(anatomy),
    )
    yield {**table, "rows": faults, "ranked": True}
    yield _table(
        "Syncs",
        "Line, Op, Device, Count:count, Waited:seconds, Source",
        (
            (where(key.site), key.op, key.device, row.calls, row.seconds, source(key.site))
            for key, row in snapshot.syncs.items()
        ),
        _SINCE_START,
        "The host has not waited for a device.",
    )
    yield _table(
        "Copies",
        "Line, Direction, Cause, Bytes:bytes, Count:count, Time:seconds, Source",
        (
            (
                where(key.site),
                f"{key.src} -> {key.dst}",
                key.cause,
                row.bytes,
                row.calls,
                row.seconds,
                source(key.site),
            )
            for key, row in snapshot.copies.items()
        ),
        _SINCE_START,
        "Nothing has been copied between devices.",
    )
    yield from _op_tables(snapshot, start_up)


def _op_tables(snapshot: Snapshot, start_up: Snapshot | None) -> Iterator[Json]:
    if start_up is None or start_up.steps_ended >= snapshot.steps_ended:
        yield _ops("Ops", snapshot.ops, snapshot.op_errors, _SINCE_START)
        return
    ops = {key: _since(row, start_up.ops.get(key)) for key, row in snapshot.ops.items()}
    errors = {key: x - start_up.op_errors.get(key, 0) for key, x in snapshot.op_errors.items()}
    yield _ops("Ops", ops, errors, "Totals since start-up ended, without set-up.")
    note = "Set-up, the first step, and what ran in the next tenth of a second or so."
    yield _ops("Ops of start-up", start_up.ops, start_up.op_errors, note)


def _since(row: Histogram, before: Histogram | None) -> Histogram:
    if before is None:
        return row
    counts = tuple(map(operator.sub, row.counts, before.counts))
    return Histogram(row.bounds, counts, max(0.0, row.seconds - before.seconds))


def _ops(
    title: str, ops: Mapping[OpKey, Histogram], errors: Mapping[OpKey, int], note: str
) -> Json:
    made = _table(
        title,
        "Op, Device, Host time:seconds, Calls:count, Mean:seconds, p99:seconds, Failed:count",
        ((*key, *_timings(row), errors.get(key, 0)) for key, row in ops.items() if row.count > 0),
        note,
        "No op has run yet.",
    )
    p99 = next(column for column in made["columns"] if column["name"] == "p99")
    p99["limit"] = next((row.bounds[-1] for row in ops.values()), None)  # reads as "over" it
    return made


def _long_wait(snapshot: Snapshot) -> str:
    """Until it counts as a stall, it is no finding, but neither is all well."""
    waits = (x for part in _by_rank(snapshot).values() for x in part.collectives_under_way.values())
    seconds = max((each.seconds for each in waits), default=0)
    if seconds < _LASTING_SECONDS:
        return ""
    return (
        f"No finding so far, but a collective has lasted {seconds:,.0f} s. "
        "To see where each rank is, run obsrt stacks."
    )


def _by_rank(snapshot: Snapshot) -> Mapping[str, Snapshot]:
    return snapshot.ranks or {"": snapshot}


def _timings(row: Histogram) -> tuple[float, ...]:
    # Interpolation can put a rare op's p99 above the time of all its calls together.
    return row.seconds, row.count, row.seconds / row.count, min(row.quantile(0.99), row.seconds)


def step_tables(snapshot: Snapshot, anatomy: Json | None, with_source: bool) -> Iterator[Json]:
    yield _table(
        "Collectives in progress",
        "Rank, Collective, Line, Age:seconds, Process group, Number:count",
        (
            (
                rank,
                key.collective,
                line_named(key.site),
                row.seconds,
                key.process_group,
                row.sequence,
            )
            for rank, part in _by_rank(snapshot).items()
            for key, row in part.collectives_under_way.items()
            if row.seconds >= _LASTING_SECONDS
        ),
        "Those that have lasted a second. Each rank numbers a group's collectives from 1.",
    )
    yield _table(
        "Ranks",
        "Rank, Steps:count, Step time:seconds, In collectives:seconds, Ops:count, "
        "Host memory:bytes, Device memory:bytes",
        (_rank(name, part) for name, part in ranks_of(snapshot).items()),
        "Step time is the mean. Ops and time in collectives are totals.",
    )
    if anatomy is None:
        return
    whole = anatomy["seconds"]
    note = f"Estimates from samples, {'for each step' if anatomy['per'] == 'step' else 'in all'}."
    yield _table(
        "Lines",
        "Line, Share:share, Time:seconds, Outside ops:seconds, Source",
        (_line(each, whole, with_source) for each in anatomy["lines"]),
        note,
    )
    yield _table(
        "Modules",
        "Module, Kind, Share:share, Forward:seconds, Backward:seconds",
        (_module(each, whole) for each in anatomy["modules"][:MAX_MODULES]),
        f"{note} A module's time is without its children's.",
    )
    yield _table(
        "Slow steps",
        "Step, Took:seconds, Usual:seconds, Longest phase, Longest activity",
        map(_slow_step, anatomy["slow_steps"]),
        "Steps that took at least twice as long as those before them.",
    )


def mean_step(snapshot: Snapshot) -> float | None:
    return snapshot.steps.seconds / snapshot.steps.count if snapshot.steps.count else None


def _rank(name: str, part: Snapshot) -> Sequence[Any]:
    allocated = [x for key, x in part.memory.items() if key.state == "allocated"]
    return (
        name,
        part.steps_ended,
        mean_step(part),
        part.collective_wait,
        sum(row.count for row in part.ops.values()),
        part.memory.get(MemoryKey("cpu", "resident")),
        sum(allocated) if allocated else None,
    )


def _module(module: Json, whole: float) -> Sequence[Any]:
    times = module["forward_seconds"], module["backward_seconds"]
    return module["module"], module["kind"], sum(times) / whole, *times


def _line(line: Json, whole: float, with_source: bool) -> Sequence[Any]:
    caller = line["caller"]
    return (
        f"{line['site']} from {caller['site']}" if caller else line["site"],
        line["seconds"] / whole,
        line["seconds"],
        line["python_seconds"],
        (caller or line)["source"] if with_source else "",
    )


def _slow_step(step: Json) -> Sequence[Any]:
    def longest(parts: Mapping[str, float]) -> str:
        name, whole = max(parts, key=parts.__getitem__), sum(parts.values())
        return f"{name}, {parts[name] / whole:.0%}" if whole else ""

    return (
        f"{step['step']} of rank {step['rank']}" if step["rank"] else str(step["step"]),
        step["seconds"],
        step["usual_seconds"],
        longest(step["phases"]),
        longest(step["activities"]),
    )
