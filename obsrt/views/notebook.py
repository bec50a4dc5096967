"""A report and its findings as plain data that shows itself, in a notebook and at a prompt."""

import json
import textwrap
from typing import Any

from obsrt.analysis.report import analyse
from obsrt.record.recording import Recording
from obsrt.views import report_file, terminal
from obsrt.views.modelling import model_of
from obsrt.views.page.content import box, content, findings_section
from obsrt.views.page.document import asset


class Report(dict[str, Any]):
    """The keys are those of the report file, in docs/reports.md."""

    def __init__(self, recording: Recording) -> None:
        report = analyse(recording)
        super().__init__(json.loads(report_file.dumps(report, recording)))
        self.model = model_of(report)

    def __repr__(self) -> str:
        return terminal.summary(self.model, findings=None)

    def _repr_html_(self) -> str:
        return _scoped(content(self.model))


class Findings(list[dict[str, Any]]):
    """A report's `findings`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report["findings"])
        self._shown = report.model.findings

    def __repr__(self) -> str:
        blocks = terminal.finding_blocks(self._shown, None)
        return textwrap.dedent("\n\n".join(map("\n".join, blocks)))

    def _repr_html_(self) -> str:
        return _scoped(findings_section(self._shown))


def _scoped(markup: str) -> str:
    """Nested, the rules reach nothing outside. Doubled, the class outweighs the notebook's own."""
    style = f".obsrt.obsrt {{ max-width: 70em; text-align: left; {asset('content.css')} }}"
    return box("div", box("style", style), box("div", markup, class_="content"), class_="obsrt")
