"""What do functions, graphs and files cost?"""

from obsrt.dashboards import queries as q
from obsrt.dashboards.board import Board
from obsrt.dashboards.panels import Box, Column, graph, table

_FILE = "{{scheme}} {{operation}}"

BOARD = Board(
    "runtime",
    "Functions and files",
    "What do functions, graphs and files cost?",
    [
        table(
            Box(1, 0, 0, 14, 8),
            "Functions",
            "function",
            [
                Column("Traces", "short", q.total("function_traces_total", by="function")),
                Column("Cache hits", "short", q.total("function_cache_hits_total", by="function")),
                Column(
                    "Compile time", "s", q.total("function_compile_seconds_total", by="function")
                ),
            ],
            "A function should be traced a few times and then only hit its cache. If its traces "
            "keep growing, pad its inputs to a few shapes. Totals run from the program's start.",
        ),
        table(
            Box(2, 14, 0, 10, 8),
            "Graph passes",
            "graph_pass",
            [
                Column("Time", "s", q.total("graph_pass_seconds_total", by="graph_pass")),
                Column(
                    "Nodes removed",
                    "short",
                    q.total("graph_pass_nodes_removed_total", by="graph_pass"),
                ),
            ],
            "The built-in passes and each plugin's optimizer. One that takes long and removes "
            "nothing can be turned off by a plugin. Totals run from the program's start.",
        ),
        graph(
            Box(3, 0, 8, 8, 8),
            "Traces per second",
            "ops",
            {"{{function}}": q.rate("function_traces_total", by="function")},
            "This should fall to zero soon after the start. If it does not, the program's log "
            "names the argument that keeps changing.",
        ),
        graph(
            Box(4, 8, 8, 8, 8),
            "File bandwidth",
            "Bps",
            {_FILE: q.rate("filesystem_bytes_total", by="scheme, operation")},
            "Graphs, checkpoints and reports that obsrt reads and writes. Steady reading means "
            "that a file is opened again in a loop: read it once.",
        ),
        graph(
            Box(5, 16, 8, 8, 8),
            "File latency, p99",
            "s",
            {_FILE: q.quantile(0.99, "filesystem_duration_seconds", "scheme, operation")},
            "Time of one call to a filesystem. If a remote one is slow, copy the file to a local "
            "disk first.",
        ),
    ],
    filters=(),
)
