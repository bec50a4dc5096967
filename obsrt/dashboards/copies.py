"""What crosses between devices, and where does the host wait?"""

from obsrt.dashboards import queries as q
from obsrt.dashboards import shared, thresholds
from obsrt.dashboards.board import Board
from obsrt.dashboards.panels import Box, graph

_BY = "src, dst"
_BYTES = q.rate("copy_bytes_total", by=_BY)

BOARD = Board(
    "copies",
    "Copies and syncs",
    "What crosses between devices, and where does the host wait?",
    [
        shared.lines(
            Box(1, 0, 0, 24, 7),
            "Lines that copy",
            [("Bytes", "bytes", "site_copy_bytes_total"), ("Copies", "short", "site_copies_total")],
            "Only the upload of each batch should repeat. For any other row with a rate, create "
            "the tensor on the device, or move it once before the loop.",
        ),
        shared.sync_lines(Box(2, 0, 7, 24, 7)),
        shared.copies_by_direction(Box(3, 0, 14, 8, 8)),
        graph(
            Box(4, 8, 14, 8, 8),
            "Copies by cause",
            "ops",
            {
                "{{cause}}": q.or_zero(q.rate("copies_total", by="cause"), "cause"),
                **shared.unfiltered("all_copies_total"),
            },
            "The program asked for explicit copies. Implicit ones hide inside other ops, such as "
            "indexing by a CPU mask, and placement ones cover a mistake: remove both kinds.",
        ),
        graph(
            Box(5, 16, 14, 8, 8),
            "Bytes by cause",
            "Bps",
            {
                "{{cause}}": q.or_zero(q.rate("copy_bytes_total", by="cause"), "cause"),
                **shared.unfiltered("all_copy_bytes_total"),
            },
            "Bytes copied each second. Many bytes by placement usually mean weights that were "
            "left on the CPU: move their module.",
        ),
        shared.copy_bandwidth(Box(6, 0, 22, 8, 8)),
        graph(
            Box(7, 8, 22, 8, 8),
            "Mean size of a copy",
            "bytes",
            {shared.ROUTE: q.ratio(_BYTES, q.rate("copies_total", by=_BY))},
            "Below a few kilobytes, a copy's fixed cost is nearly all of its time. If such "
            "copies are many, join them into one tensor first.",
        ),
        graph(
            Box(8, 16, 22, 8, 8),
            "Copy latency",
            "s",
            shared.quantiles("copy_duration_seconds"),
            "Host time of one copy, without its wait for earlier work. If uploads take "
            "milliseconds, set pin_memory=True on the loader and upload with non_blocking=True.",
        ),
        graph(
            Box(9, 0, 30, 8, 8),
            "Syncs by op",
            "ops",
            {
                "{{op}}": q.or_zero(q.top(q.rate("syncs_total", by="op")), "op"),
                **shared.unfiltered("all_syncs_total"),
            },
            "Waits each second. More than the step rate is bad. item and is_nonzero come from "
            "reading a value, index from a mask, and to from a blocking copy: see their lines.",
        ),
        graph(
            Box(10, 8, 30, 8, 8),
            "Time spent waiting",
            "percentunit",
            shared.selected_and_all("sync_wait_seconds_total", "all_sync_wait_seconds_total"),
            "Wall time in syncs, summed over threads and programs. A long wait in few syncs is a "
            "busy GPU, which is good. Many short waits starve it: remove those.",
        ),
        graph(
            Box(11, 16, 30, 8, 8),
            "Step time in copies",
            "percentunit",
            {"copies": shared.copy_share()},
            f"Host time in copies, as a share of step time. Above {thresholds.COPY_SHARE:.0%} an "
            "alert fires: fix the top of the lines that copy.",
        ),
        shared.lines(
            Box(12, 0, 38, 16, 7),
            "Lines that read a download too early",
            [("Reads", "short", "early_reads_total")],
            "A non_blocking download was read with no wait between, so its values may be stale. "
            "Any row is a bug: drop non_blocking=True there, or wait for an event first.",
        ),
        graph(
            Box(13, 16, 38, 8, 7),
            "Early reads",
            "ops",
            shared.unfiltered("all_early_reads_total"),
            "Reads of an unfinished download, each second. It should stay at zero: if not, fix "
            "the lines beside it. The python probe does not find them.",
        ),
    ],
)
