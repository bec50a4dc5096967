"""The report file. docs/reports.md describes its format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from obsrt.analysis.anatomy import anatomy
from obsrt.analysis.findings import findings
from obsrt.analysis.run import total
from obsrt.base.errors import ObsrtError
from obsrt.io import files
from obsrt.record.figures import Tally
from obsrt.record.keys import ACTIVITIES, PHASES, DroppedKey
from obsrt.record.snapshot import Snapshot
from obsrt.views.report import shape
from obsrt.views.report.gated import peak_memory, per_line
from obsrt.views.report.history import history, memory

FORMAT_VERSION = 1
MAX_FILE_BYTES = 32 * 2**20

Report = dict[str, Any]


def build(snapshot: Snapshot) -> Report:
    steps = snapshot.steps_ended
    ranks = max(1, sum(bool(part.steps_ended) for part in snapshot.ranks.values()))

    def loops(row: Tally) -> bool:
        return row.last_step > row.first_step or (row.repeats > 0 and row.rounds > ranks)

    def per_step(rows: Iterable[Tally], amount: str) -> float:
        # Set-up work is left out, so that runs of different lengths can be compared.
        looping = total(row for row in rows if steps <= ranks or loops(row))
        return float(getattr(looping, amount) / (steps or 1))

    copies, syncs, waits = (
        table.values() for table in (snapshot.copies, snapshot.syncs, snapshot.data_waits)
    )
    timed = snapshot.steps
    ops = sorted(snapshot.ops.items(), key=lambda item: -item[1].seconds)
    return {
        "format_version": FORMAT_VERSION,
        "build": snapshot.build._asdict(),
        "seconds": snapshot.seconds,
        "steps": steps,
        "step_seconds": timed.seconds / timed.count if timed.count else None,
        "per_step": {
            "copies": per_step(copies, "calls"),
            "copy_bytes": per_step(copies, "bytes"),
            "syncs": per_step(syncs, "calls"),
            "placement_warnings": per_step(snapshot.warnings.values(), "calls"),
            "sync_wait_seconds": per_step(syncs, "seconds"),
            "data_wait_seconds": per_step(waits, "seconds") if waits else None,
        },
        "findings": [finding.as_json() for finding in findings(snapshot)],
        "ops": [
            {**key._asdict(), "calls": row.count, "seconds": row.seconds}
            for key, row in ops
            if row.count
        ],
        "copies": _rows(snapshot.copies, "calls", "bytes", "seconds"),
        "syncs": _rows(snapshot.syncs, "calls", "seconds"),
        "ranks": [
            _rank(name, part)
            for name, part in sorted(snapshot.ranks.items(), key=lambda x: (len(x[0]), x[0]))
            if name
        ],
        "anatomy": anatomy(snapshot),
        "folded": snapshot.folded,
        "dropped": {what: snapshot.dropped.get(DroppedKey(what), 0) for what in shape.DROPPED},
        "per_line": per_line(snapshot, per_step),
        "peak_memory_bytes": peak_memory(snapshot),
        "memory": memory(snapshot),
        "history": history(snapshot),
    }


def _rank(name: str, snapshot: Snapshot) -> Report:
    timed = snapshot.steps
    return {
        "rank": name,
        "ops": sum(row.count for row in snapshot.ops.values()),
        "steps": snapshot.steps_ended,
        "step_seconds": timed.seconds / timed.count if timed.count else None,
        "collective_seconds": snapshot.collective_wait or 0.0,
    }


def _rows(table: Mapping[Any, Tally], *amounts: str) -> list[Report]:
    return [
        {**key._asdict(), "site": key.site.label, **{name: getattr(row, name) for name in amounts}}
        for key, row in sorted(table.items(), key=lambda item: -item[1].seconds)
    ]


def dumps(snapshot: Snapshot) -> str:
    return _laid_out(build(snapshot)) + "\n"


def _laid_out(value: Any, indent: str = "") -> str:
    """A line for each row. Indented throughout, a deep flame graph would be mostly spaces."""
    if not value or not isinstance(value, dict | list) or len(indent) == 2:
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, list):
        ends, members = "[]", [_laid_out(each, inner) for each in value]
    else:
        ends, members = "{}", [f"{json.dumps(k)}: {_laid_out(x, inner)}" for k, x in value.items()]
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(members) + f"\n{indent}{ends[1]}"


def load(path: str) -> Report:
    from obsrt.io import filesystems

    try:
        with filesystems.open_file(path) as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
        report: Report = json.loads(content)
        shape.check(report, {"format_version": int})
        if report["format_version"] != FORMAT_VERSION:
            raise ObsrtError(
                f"{path} has format version {report['format_version']}, and this obsrt reads "
                f"version {FORMAT_VERSION}. Upgrade obsrt."
            )
        added_since: Report = {"ranks": [], "folded": 0, "history": [], "anatomy": None}
        added_since |= {"per_line": None, "peak_memory_bytes": None, "memory": []}
        added_since["dropped"] = dict.fromkeys(shape.DROPPED, 0)
        report = {**added_since, **report}
        shape.check(report, {"findings": [{}]})
        newer: Report = {"cause": "", "inner": None, "can_change": True, "ranks": []}
        report["findings"] = [{**newer, **each} for each in report["findings"]]
        shape.check(report, shape.REPORT)
        if report["anatomy"] and not report["anatomy"]["seconds"]:
            raise ValueError("anatomy.seconds cannot be 0")
        _add_activities(report["anatomy"])
    except OSError as error:
        raise ObsrtError(f"cannot read {path}: {files.reason(error)}.") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ObsrtError(f"{path} is not a report from obsrt run --report: {error}.") from None
    return report


def _add_activities(anatomy: Report | None) -> None:
    """An earlier obsrt had their time under `python`."""
    if anatomy:
        of_steps = (each["activities"] for each in anatomy["slow_steps"])
        times = (anatomy["times"][phase] for phase in PHASES)
        for seconds in (anatomy["activities"], *times, *of_steps):
            seconds.update({name: 0.0 for name in ACTIVITIES if name not in seconds})
            shape.check(seconds, dict.fromkeys(ACTIVITIES, float), "anatomy.activities")
