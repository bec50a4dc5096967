"""What every dashboard has: its variables, and links to the others."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from obsrt.dashboards.panels import DATASOURCE, Panel
from obsrt.dashboards.queries import JOB, TARGET, series

_OPS = series("op_duration_seconds", TARGET, suffix="_count")
_FILTER_SOURCES = {"device": _OPS, "op": _OPS, "run": series("build_info", TARGET)}

# What the SDK fills in and Grafana does not write. Grafana 10 keys variables by `id`, and the SDK
# gives them all the same one.
_SDK_VARIABLE_KEYS = ("id", "auto", "auto_count", "auto_min")
_SDK_PANEL_KEYS = ("repeatDirection", "transparent")
_SDK_OPTION_KEYS = ("frameIndex", "showTypeIcons", "showValue")


@dataclass(frozen=True)
class Board:
    name: str
    title: str
    description: str
    panels: list[Panel]
    filters: tuple[str, ...] = ("device", "op")

    @property
    def uid(self) -> str:
        return f"obsrt-{self.name}"

    def render(self, boards: Iterable["Board"]) -> str:
        board = (
            dashboard.Dashboard(f"obsrt / {self.title}")
            .uid(self.uid)
            .description(self.description)
            .tags(["obsrt"])
            .time("now-30m", "now")
            .refresh("10s")
            .tooltip(DashboardCursorSync.CROSSHAIR)
            .links([other.link() for other in boards if other is not self])
            .with_variable(
                dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
            )
            # All is a pattern, not the listed values: there are none until a target has answered.
            .with_variable(_filter("job", series("build_info")).all_value(".+"))
            .with_variable(_filter("instance", series("build_info", JOB)).all_value(".+"))
        )
        for label in self.filters:
            board.with_variable(_filter(label, _FILTER_SOURCES[label]).all_value(".*"))
        built = board.build()
        # Not `with_panel`, which takes the top left corner for "no position".
        built.panels = [panel.build() for panel in self.panels]
        model = _as_grafana_exports(json.loads(json.dumps(built, cls=JSONEncoder)))
        return json.dumps(model, indent=2, sort_keys=True) + "\n"

    def link(self) -> dashboard.DashboardLink:
        link = dashboard.DashboardLink(self.title).url(f"/d/{self.uid}").icon("dashboard")
        return link.tooltip(self.description).include_vars(True).keep_time(True)


def _as_grafana_exports(model: dict[str, Any]) -> dict[str, Any]:
    def drop(part: dict[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            part.pop(key, None)

    model["annotations"] = {"list": []}
    for variable in model["templating"]["list"]:
        drop(variable, _SDK_VARIABLE_KEYS)
        for key, value in {"current": {}, "options": [], "refresh": 1, "regex": ""}.items():
            variable.setdefault(key, value)
    for panel in model["panels"]:
        drop(panel, _SDK_PANEL_KEYS)
        drop(panel["options"], _SDK_OPTION_KEYS)
        if not panel["transformations"]:
            del panel["transformations"]
    return model


def _filter(label: str, selector: str) -> dashboard.QueryVariable:
    # Grafana escapes regex characters only in variables that take several values.
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATASOURCE)
        .query(f"label_values({selector}, {label})")
        .multi(True)
        .include_all(True)
        .current(VariableOption(True, ["All"], ["$__all"]))
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )
