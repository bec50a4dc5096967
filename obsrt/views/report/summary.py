"""A report as text: the summary on exit, and what `obsrt report` prints."""

import textwrap
from collections.abc import Iterator
from itertools import zip_longest

from obsrt.analysis.findings import WAIT_NOTE, none_found
from obsrt.analysis.transfers import (
    NOMINAL_BYTES_A_SECOND,
    NOMINAL_COPY_SECONDS,
    NOMINAL_SYNC_SECONDS,
)
from obsrt.base.text import duration, printable, table
from obsrt.record.arena import STEP_SLOTS
from obsrt.views.report import tables
from obsrt.views.report.document import Report

_WIDTH = 100


def summary(report: Report, *, findings: int | None = 10, rows: int = 5, details: int = 3) -> str:
    """`rows` is the length of a table of totals, and `details` that of the lesser tables."""
    lines, blocks = [printable(headline(report))], []
    if anatomy := report["anatomy"]:
        lines = [printable(anatomy["verdict"]), f"  {lines[0]}"]
        blocks.append(_beside(_text(tables.phases(anatomy)), _text(tables.activities(anatomy))))
        blocks += [_text(each, details) for each in tables.details(anatomy)]
    blocks += [_text(each, details if each.is_minor else rows) for each in tables.totals(report)]
    for block in filter(None, blocks):
        lines += ["", *block]
    shown = report["findings"][:findings]
    if shown:
        lines += ["", f"  {findings_title(report)}:"]
    elif not report["findings"]:
        lines += ["", *_wrapped(none_found(anatomy), "  ")]
    for rank, (heading, finding) in enumerate(grouped(shown), 1):
        lines += ["", f"  {printable(heading)}"] if heading else []
        lines += ["", *finding_lines(rank, finding)]
    if hidden := len(report["findings"]) - len(shown):
        lines += ["", f"  {hidden} more are in the file that --report writes."]
    for note in notes(report):
        lines += ["", *_wrapped(note, "  ")]
    return "\n".join(lines)


def headline(report: Report) -> str:
    calls = sum(row["calls"] for row in report["ops"])
    text = f"{calls:,} ops in {duration(report['seconds'])} ({report['build']['probe']} probe)"
    if report["step_seconds"] is not None:
        text += f"; {report['steps']:,} steps of {duration(report['step_seconds'])}"
    return text


def findings_title(report: Report) -> str:
    return f"Lines at fault, by their cost {'for each step' if report['steps'] else 'in all'}"


def cost(finding: Report) -> str:
    if finding["seconds"] and finding["wait_seconds"] == finding["seconds"]:
        return f"{duration(finding['seconds'])} waiting"
    waiting = f", of which {duration(finding['wait_seconds'])} waiting"
    return duration(finding["seconds"]) + (waiting if finding["wait_seconds"] else "")


def grouped(findings: list[Report]) -> Iterator[tuple[str, Report]]:
    """Each with a heading, if it is the first that only a library's authors can change."""
    can_change = True
    for finding in findings:
        is_first = can_change and not finding["can_change"]
        can_change = finding["can_change"]
        yield "In libraries, with no switch that obsrt knows of:" if is_first else "", finding


def places(finding: Report) -> list[tuple[str, Report]]:
    """From torch's own line out to the user's, each with the word before it."""
    found = ("in", finding["inner"]), ("at", finding), ("from", finding["caller"])
    return [(word, at) for word, at in found if at and at["line"]]


def quote(at: Report) -> str:
    return str(at.get("statement", at["source"]))


def notes(report: Report) -> list[str]:
    found = []
    if not report["anatomy"] and report["build"]["probe"] == "python":
        found.append(
            "There is no breakdown by phase, module or line, since only the native probe measures "
            "it. To get that probe, see obsrt doctor."
        )
    if any(finding["wait_seconds"] for finding in report["findings"]):
        found.append(WAIT_NOTE)
    if report["findings"] and any(row["device"].startswith("sim") for row in report["ops"]):
        found.append(
            "The GPUs were simulated: the counts follow PyTorch's CUDA sources, with the "
            "exceptions in docs/simulated-counts.md, and the times say nothing about a real GPU. "
            f"Findings take a sync to cost {duration(NOMINAL_SYNC_SECONDS)}, and a copy "
            f"{duration(NOMINAL_COPY_SECONDS)} and {duration(1e6 / NOMINAL_BYTES_A_SECOND)} "
            "for each MB."
        )
    if report["syncs"] and not report["steps"]:
        found.append("No steps were seen. Mark them with obsrt.step() for more findings.")
    if report["folded"]:
        found.append(
            f"{report['folded']:,} events are counted under 'other', since there were too many "
            "lines or ops. A line that runs often still gets a row of its own."
        )
    if rows := report["dropped"]["rows"]:
        found.append(
            f"A process ran out of room for its figures, so {rows:,} rows are missing. Their ops "
            "are counted under 'other'."
        )
    if steps := report["dropped"]["steps"]:
        found.append(
            f"{steps:,} steps are counted, but missing from the history and the slow steps: a "
            f"process keeps its latest {STEP_SLOTS:,}, and they were not read in time."
        )
    return found


def _text(each: tables.Table, most: int | None = None) -> list[str]:
    return table([(each.title, *each.columns), *each.rows[:most]], each.align) if each.rows else []


def _beside(left: list[str], right: list[str]) -> list[str]:
    width = max(map(len, left)) + 2
    return [f"{a:{width}}{b}".rstrip() for a, b in zip_longest(left, right, fillvalue="")]


def finding_lines(rank: int, finding: Report) -> list[str]:
    indent, price = " " * 6, f" ({cost(finding)})" if finding["seconds"] else ""
    return [
        *_wrapped(
            f"{rank}. {finding['title']}: {finding['detail']}{price}",
            indent,
            indent[len(str(rank)) + 2 :],
        ),
        *(
            printable(f"{indent}{word} {at['site']}  {quote(at)}").rstrip()
            for word, at in places(finding)
        ),
        *_wrapped(finding["advice"], indent),
    ]


def _wrapped(text: str, indent: str, first: str | None = None) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first or indent,
        break_on_hyphens=False,
        subsequent_indent=indent,
    )
