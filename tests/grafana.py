"""Reads the committed dashboards, and fills in their queries as Grafana does."""

import json
import math
import re

from processes import ROOT

BOARDS = {path.stem: json.loads(path.read_bytes()) for path in ROOT.glob("dashboards/*.json")}
TARGETS = [
    (name, panel, target)
    for name, board in sorted(BOARDS.items())
    for panel in board["panels"]
    for target in panel["targets"]
]


def escaped(*values):
    """A multi-value variable's selection, inside a double-quoted PromQL string."""
    words = [re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", value) for value in values]
    return words[0] if len(words) == 1 else f"({'|'.join(words)})"


def filled(query, **selected):
    values = {"__rate_interval": "3s", "__range": "30m", "job": "obsrt"}
    for variable in BOARDS["overview"]["templating"]["list"]:
        if "allValue" in variable:
            values[variable["name"]] = variable["allValue"]
    values.update({name: escaped(*choice) for name, choice in selected.items()})
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


def query_of(board, title, index=0):
    panel = next(panel for panel in BOARDS[board]["panels"] if panel["title"] == title)
    return panel["targets"][index]["expr"]


def check_panels(server, *boards):
    """Each query of these boards has data, with the labels that its legend names."""
    for board, panel, target in TARGETS:
        if board in boards:
            rows = server.wait(filled(target["expr"]))
            assert all(math.isfinite(value) for _, value in rows), (board, panel["title"])
            for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
                assert any(label in labels for labels, _ in rows) or rows[0][1] == 0
