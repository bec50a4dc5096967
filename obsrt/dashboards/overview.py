"""Is the program healthy, and what is worst?"""

from obsrt.dashboards import queries as q
from obsrt.dashboards import shared, thresholds
from obsrt.dashboards.board import Board
from obsrt.dashboards.panels import Box, Column, graph, stat, table
from obsrt.metrics import catalogue as m
from obsrt.report.findings import STARVED_SHARE

_IN_USE = q.series(m.DEVICE_MEMORY, where='state=~"allocated|resident"')
_CAPACITY = q.series(m.DEVICE_MEMORY, where='state="total"')
_MEMORY_SHARE = f"{_IN_USE} / ignoring(state) {_CAPACITY}"
_WAITING = q.rate(m.DATA_WAIT, by="instance, rank")
_PROCESS = "job, instance, rank"
_BUILD = "instance, version, torch, probe"

BOARD = Board(
    "overview",
    "Overview",
    "Is it healthy, and what is worst?",
    [
        stat(
            Box(10, 0, 0, 4, 3),
            "Lost targets",
            "short",
            f"sum(1 - up{{{q.TARGET}}})",
            "Programs that do not answer their scrapes. Above zero, the other panels leave them "
            "out: check whether the run ended, crashed or is bound to another address.",
            bad=1,
        ),
        stat(
            Box(11, 4, 0, 4, 3),
            "Step time",
            "s",
            q.while_alive(q.mean(m.POOLED_STEP_DURATION)),
            "The mean step. If it is not measured, the run has stalled or has no optimizer: a "
            "server marks its steps with obsrt.step().",
        ),
        stat(
            Box(12, 8, 0, 4, 3),
            "Step time in copies",
            "percentunit",
            shared.copy_share(),
            f"Host time in copies, as a share of step time. Above {thresholds.COPY_SHARE:.0%}, "
            "open Copies and syncs and fix the top line.",
            bad=thresholds.COPY_SHARE,
        ),
        stat(
            Box(13, 12, 0, 4, 3),
            "Placement warnings",
            "short",
            q.or_zero(q.total(m.PLACEMENT_WARNINGS)),
            "Warnings since the program started. Any is a bug: its line is in the table below.",
            bad=1,
        ),
        stat(
            Box(14, 16, 0, 4, 3),
            "Placement errors",
            "short",
            q.or_zero(q.total(m.PLACEMENT_ERRORS)),
            "Ops refused for mixed devices since the program started. Any is a bug: open "
            "Placement for its line.",
            bad=1,
        ),
        stat(
            Box(15, 20, 0, 4, 3),
            "Failed ops",
            "short",
            q.or_zero(q.total(m.OP_ERRORS)),
            "Ops that raised since the program started. A few may be a library's own probing; if "
            "the number grows, open Ops to see which.",
        ),
        graph(
            Box(55, 0, 3, 6, 6),
            "Ops per second",
            "ops",
            {"ops": q.or_zero(q.rate(m.OP_DURATION, "_count"))},
            "Ops that the program and autograd call. A fall to zero is a stall: look at the "
            "program's stack. A dip is often a slow input pipeline or a checkpoint.",
        ),
        graph(
            Box(16, 6, 3, 6, 6),
            "Step time",
            "s",
            {
                "mean": q.while_alive(q.mean(m.POOLED_STEP_DURATION)),
                "p90": q.while_alive(q.quantile(0.9, m.POOLED_STEP_DURATION)),
            },
            "Time from one step to the next. If it rises, see which of the other panels rose "
            "with it. A p90 far above the mean points to periodic logging or saving.",
        ),
        shared.placement_warnings(Box(23, 12, 3, 6, 5)),
        graph(
            Box(17, 18, 3, 6, 5),
            "Memory in use",
            "percentunit",
            {"{{instance}} {{device}}": q.top(f"max by (instance, device) ({_MEMORY_SHARE})", 16)},
            f"Memory in tensors, on the fullest devices. Above {thresholds.MEMORY_SHARE:.0%} an "
            "allocation may fail: shrink the batch. A steady climb is a leak, often of a loss "
            "that was kept without detach().",
        ),
        shared.copies_by_direction(Box(60, 12, 8, 6, 6)),
        graph(
            Box(18, 18, 8, 6, 6),
            "Syncs per second",
            "ops",
            {"syncs": q.or_zero(q.rate(m.SYNCS))},
            "Times that the host waited for a device. More than the step rate means that each "
            "step stalls: fix the top of the lines that wait.",
        ),
        shared.warning_lines(Box(19, 0, 9, 12, 5)),
        shared.op_latency(Box(2, 0, 14, 12, 8)),
        shared.sync_lines(Box(20, 12, 14, 12, 8)),
        shared.copy_bandwidth(Box(4, 0, 22, 12, 8)),
        graph(
            Box(22, 12, 22, 12, 8),
            "Waiting for data",
            "percentunit",
            {"{{instance}}": q.while_alive(f"max by (instance) ({_WAITING})")},
            "The share of wall time that a host's worst rank waits for a DataLoader. "
            f"Above {STARVED_SHARE:.0%} the GPU is probably starved: raise num_workers, or "
            "prepare the data ahead of time.",
        ),
        table(
            Box(21, 0, 30, 24, 5),
            "Programs",
            _BUILD,
            [
                Column(
                    "Folded events",
                    "short",
                    f"sum by ({_BUILD}) ({q.series(m.BUILD_INFO)} "
                    f"* on(job, instance, rank) group_left() {q.series(m.FOLDED)})",
                ),
                Column(
                    "Time in obsrt, worst rank",
                    "percentunit",
                    f"max by ({_BUILD}) ({q.series(m.BUILD_INFO)} "
                    f"* on(job, instance, rank) group_left() {q.rate(m.OVERHEAD, by=_PROCESS)})",
                ),
            ],
            "The python probe slows a program down: install a compiler and run obsrt build. "
            "Folded events were counted under the label other, because a cap was reached.",
        ),
    ],
)
