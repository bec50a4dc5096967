"""What every dashboard has: its variables, and links to the others."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from obsrt.dashboards.panels import DATASOURCE, Panel
from obsrt.dashboards.queries import TARGET
from obsrt.metrics.catalogue import BUILD_INFO, OP_DURATION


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
        ops = f"{OP_DURATION.name}_count{{{TARGET}}}"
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
            # All jobs and instances means those of obsrt, so that `up` counts no others.
            .with_variable(_filter("job", BUILD_INFO.name))
            .with_variable(_filter("instance", f'{BUILD_INFO.name}{{job=~"$job"}}').all_value(".+"))
        )
        for label in self.filters:
            board.with_variable(_filter(label, ops).all_value(".*"))
        built = board.build()
        # Not `with_panel`, which takes the top left corner for "no position".
        built.panels = [panel.build() for panel in self.panels]
        return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"

    def link(self) -> dashboard.DashboardLink:
        link = dashboard.DashboardLink(self.title).url(f"/d/{self.uid}").icon("dashboard")
        return link.tooltip(self.description).include_vars(True).keep_time(True)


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
