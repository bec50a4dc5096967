"""A report and its findings as plain data that shows itself, in a notebook and at a prompt."""

import json
from typing import Any

from obsrt.analysis.findings import none_found
from obsrt.record.snapshot import Snapshot
from obsrt.views.report import document, page, summary, tables

_ROWS = 10
_STYLE = (
    "text-align: left; max-width: 62em; overflow-wrap: anywhere; "
    "table { table-layout: auto; color: inherit; font-size: inherit; }"
)


class Report(dict[str, Any]):
    """The keys are those of the report file, in docs/reports.md."""

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Report":
        return cls(json.loads(document.dumps(snapshot)))

    def __repr__(self) -> str:
        return summary.summary(self, findings=None)

    def _repr_html_(self) -> str:
        anatomy = self["anatomy"]
        totals = "".join(page.table_section(each, _ROWS) for each in tables.totals(self))
        return _scoped(
            page.tag("p", anatomy["verdict"], ' id="verdict"') if anatomy else "",
            page.tag("p", summary.headline(self)),
            Findings(self).html(),
            *(page.tag("p", note) for note in summary.notes(self)),
            _folded("Where the time goes", "".join(page.breakdown(anatomy)) if anatomy else ""),
            _folded("Ops and copies", totals),
        )


class Findings(list[dict[str, Any]]):
    """A report's `findings`."""

    def __init__(self, report: document.Report) -> None:
        super().__init__(report["findings"])
        self._title = summary.findings_title(report)
        self._if_none = none_found(report["anatomy"])

    def __repr__(self) -> str:
        shown = ("\n".join(summary.finding_lines(rank, each)) for rank, each in enumerate(self, 1))
        return "\n\n".join([f"{self._title}:", *shown]) if self else self._if_none

    def _repr_html_(self) -> str:
        return _scoped(self.html())

    def html(self) -> str:
        if not self:
            return page.tag("p", self._if_none)
        most = max(each["seconds"] for each in self)
        items = "".join(page.finding_item(each, most) for each in self)
        return f"{page.tag('h2', self._title)}<ol>{items}</ol>"


def _folded(title: str, content: str) -> str:
    return content and f"<details>{page.tag('summary', title)}{content}</details>"


def _scoped(*parts: str) -> str:
    """Nested, the page's rules reach nothing outside, and those for its root match nothing.

    The others set no colour but translucent ones, so the notebook's theme shows through. The class
    is doubled to outweigh the notebook's own rules for tables.
    """
    style = f".obsrt.obsrt {{ {_STYLE} {page.asset('report', 'page.css')} }}"
    return f'<div class="obsrt"><style>{style}</style>{"".join(parts)}</div>'
