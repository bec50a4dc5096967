"""Which lines mix devices?"""

from obsrt.dashboards import queries as q
from obsrt.dashboards import shared
from obsrt.dashboards.board import Board
from obsrt.dashboards.panels import Box, graph

_PLACED = q.rate("copy_bytes_total", by="src, dst", where='cause="placement"')

BOARD = Board(
    "placement",
    "Placement",
    "Which lines mix devices?",
    [
        shared.warning_lines(Box(1, 0, 0, 24, 8)),
        shared.lines(
            Box(2, 0, 8, 24, 6),
            "Lines with placement errors",
            [("Errors", "short", "placement_errors_total")],
            "Each row is a line whose op was refused. Move the input from src to dst, or run "
            "with --policy warn to go on and list every such line.",
        ),
        shared.placement_warnings(Box(3, 0, 14, 8, 8)),
        graph(
            Box(4, 8, 14, 8, 8),
            "Placement errors",
            "ops",
            shared.selected_and_all("placement_errors_total", "all_placement_errors_total"),
            "Ops refused each second. In a server, each is probably a failed request: fix the "
            "lines in the table. An error that ends a program may come after its last scrape.",
        ),
        graph(
            Box(5, 16, 14, 8, 8),
            "Bytes that placement copies",
            "Bps",
            {shared.ROUTE: q.or_zero(_PLACED, "src")},
            "What the mistakes cost, under the silent policies too. Anything above zero can be "
            "saved: open Copies and syncs for the lines whose cause is placement.",
        ),
    ],
)
