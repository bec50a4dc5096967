"""A report as one HTML file, with nothing to fetch."""

import json
from html import escape
from importlib import resources

from obsrt.analysis.findings import none_found
from obsrt.base.text import printable
from obsrt.views.report import summary, tables
from obsrt.views.report.document import Report

_ROWS, _DETAIL_ROWS = 30, 10


def asset(package: str, name: str) -> str:
    return resources.files(f"obsrt.views.{package}").joinpath(name).read_text(encoding="utf-8")


def tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(printable(text))}</{name}>"


def page(report: Report) -> str:
    findings, anatomy = report["findings"], report["anatomy"]
    most = max((finding["seconds"] for finding in findings), default=0)
    listed = "".join(finding_item(finding, most) for finding in findings)
    style = asset("report", "page.css") + asset("flame", "flame.css")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<title>obsrt report</title><link rel="icon" href="data:,"><style>{style}</style>',
            "<h1>obsrt report</h1>",
            tag("p", anatomy["verdict"], ' id="verdict"') if anatomy else "",
            tag("p", f"{summary.headline(report)}; torch {report['build']['torch']}"),
            *(breakdown(anatomy) if anatomy else ()),
            tag("h2", summary.findings_title(report)),
            f"<ol>{listed}</ol>" if findings else tag("p", none_found(anatomy)),
            *(tag("p", note) for note in summary.notes(report)),
            _flame(anatomy) if anatomy and anatomy["flame"]["children"] else "",
            *(table_section(each, _ROWS) for each in tables.totals(report)),
            "</html>\n",
        ]
    )


def breakdown(anatomy: Report) -> list[str]:
    parts = tables.phases(anatomy), tables.activities(anatomy)
    return [
        f'<div class="beside">{"".join(table_section(each, _ROWS) for each in parts)}</div>',
        *(table_section(each, _DETAIL_ROWS) for each in tables.details(anatomy)),
    ]


def _flame(anatomy: Report) -> str:
    tree = json.dumps(anatomy["flame"]).replace("<", r"\u003c")  # so no name can end the script
    return (
        tag("h2", f"Calls, {tables.span(anatomy)} (estimates)")
        + '<div id="flame"><noscript>The flame graph needs JavaScript.</noscript></div>'
        + f"<script>{asset('flame', 'flame.js')}</script>"
        + f'<script>drawFlame(document.getElementById("flame"), {tree})</script>'
    )


def finding_item(finding: Report, most: float) -> str:
    parts = [
        tag("h3", f"{finding['title']}: {finding['detail']}"),
        f'<p><meter value="{finding["seconds"] / (most or 1):.3f}"></meter>',
        tag("span", summary.cost(finding)) + "</p>",
        *(
            tag("small", f"{word.capitalize()} {at['site']}, in {at['function']} ({at['file']})")
            + (tag("pre", summary.quote(at)) if at["source"] else "")
            for word, at in summary.places(finding)
        ),
        tag("p", finding["advice"]),
    ]
    return f"<li>{''.join(parts)}</li>"


def table_section(table: tables.Table, most: int) -> str:
    if not table.rows:
        return ""
    classes = [' class="number"' if side == ">" else "" for side in table.align]

    def row(cell: str, cells: tuple[str, ...], share: float = 0) -> str:
        bar = f' style="--share: {share:.1%}"' if share else ""
        return f"<tr{bar}>{''.join(tag(cell, *x) for x in zip(cells, classes, strict=True))}</tr>"

    body = row("th", ("", *table.columns)) + "".join(
        row("td", tuple(cells), *table.shares[index : index + 1])
        for index, cells in enumerate(table.rows[:most])
    )
    cut = f" The first {most} of {len(table.rows):,} are shown." if table.rows[most:] else ""
    heading = tag("h2", table.title.capitalize()) + tag("small", (table.about + cut).strip())
    return f"<section>{heading}<table>{body}</table></section>"
