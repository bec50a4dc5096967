"""Merges the reports of a job's hosts into one."""

from collections.abc import Iterable, Sequence

from obsrt.analysis.findings import ranked
from obsrt.views.report.document import Report
from obsrt.views.report.gated import COUNTS
from obsrt.views.report.merging_anatomy import merged_anatomy
from obsrt.views.report.shape import DROPPED

_AMOUNTS = ("calls", "bytes", "seconds")


def merged(reports: Sequence[Report]) -> Report:
    """Totals are added. Figures for each step are averaged, by each host's steps."""
    if not reports[1:]:
        return reports[0]
    steps = sum(each["steps"] for each in reports)
    shares = [each["steps"] / steps if steps else 1.0 for each in reports]

    def mean(values: Iterable[float | None]) -> float | None:
        known = [x * share for x, share in zip(values, shares, strict=True) if x is not None]
        return sum(known) if known else None

    findings: dict[object, Report] = {}
    for report, share in zip(reports, shares, strict=True):
        for each in report["findings"]:
            key = each["kind"], each["file"], each["line"], str(each["caller"])
            finding = findings.setdefault(key, {**each, "seconds": 0.0, "wait_seconds": 0.0})
            finding["ranks"] = list(dict.fromkeys(finding["ranks"] + each["ranks"]))
            for name in ("seconds", "wait_seconds"):
                finding[name] += each[name] * share
    return {
        **reports[0],
        "seconds": max(each["seconds"] for each in reports),
        "steps": steps,
        "step_seconds": mean(each["step_seconds"] for each in reports),
        "per_step": {
            name: mean(each["per_step"].get(name) for each in reports)
            for name in reports[0]["per_step"]
        },
        "findings": ranked(findings.values(), _facts),
        **{name: _added(reports, name) for name in ("ops", "copies", "syncs")},
        **{
            name: [x for each in reports for x in each[name]]
            for name in ("ranks", "memory", "history")
        },
        "anatomy": merged_anatomy(reports),
        "folded": sum(each["folded"] for each in reports),
        "dropped": {what: sum(each["dropped"][what] for each in reports) for what in DROPPED},
        "per_line": _per_line(reports, shares),
        "peak_memory_bytes": max(
            filter(None, (each["peak_memory_bytes"] for each in reports)), default=None
        ),
    }


def _facts(finding: Report) -> tuple[str, object, bool, float]:
    caller = finding["caller"] and (finding["caller"]["file"], finding["caller"]["line"])
    return finding["kind"], caller, finding["can_change"], finding["seconds"]


def _per_line(reports: Sequence[Report], shares: Sequence[float]) -> list[Report] | None:
    """None unless every host has it, since the lines would not add up to `per_step`."""
    if any(each["per_line"] is None for each in reports):
        return None
    lines: dict[object, Report] = {}
    for report, share in zip(reports, shares, strict=True):
        for each in report["per_line"]:
            key = each["file"], each["line"], str(each["caller"])
            line = lines.setdefault(key, {**each, **dict.fromkeys(COUNTS, 0.0)})
            for name in COUNTS:
                line[name] += each[name] * share
    return list(lines.values())


def _added(reports: Sequence[Report], table: str) -> list[Report]:
    rows: dict[object, Report] = {}
    for row in (row for report in reports for row in report[table]):
        key = repr(sorted((name, value) for name, value in row.items() if name not in _AMOUNTS))
        before = rows.get(key, {})
        rows[key] = {**row, **{x: row[x] + before.get(x, 0) for x in _AMOUNTS if x in row}}
    return _costliest_first(rows.values())


def _costliest_first(rows: Iterable[Report]) -> list[Report]:
    return sorted(rows, key=lambda row: -row["seconds"])
