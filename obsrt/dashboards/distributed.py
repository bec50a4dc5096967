"""Which rank do the others wait for?"""

from obsrt.dashboards import queries as q
from obsrt.dashboards import rules, thresholds
from obsrt.dashboards.board import Board
from obsrt.dashboards.panels import Box, Column, graph, table
from obsrt.metrics import catalogue as m

_RANK = "job, instance, rank"
_STEPS = q.rate(m.STEP_DURATION, "_count", _RANK)
_STEP_TIME = q.rate(m.STEP_DURATION, "_sum", _RANK)
_WAIT = q.rate(m.COLLECTIVE_WAIT, by=_RANK)
_OWN_WORK = q.while_alive(q.ratio(f"clamp_min({_STEP_TIME} - {_WAIT}, 0)", _STEPS))
_SLOWEST = f"topk by (job) (1, {_OWN_WORK})"
_TYPICAL = f"quantile by (job) (0.5, {_OWN_WORK})"

BOARD = Board(
    "distributed",
    "Distributed",
    "Which rank do the others wait for?",
    [
        table(
            Box(1, 0, 0, 24, 4),
            "Straggler",
            _RANK,
            [
                Column("Own work in a step", "s", _SLOWEST),
                Column("Behind the median", "s", f"{_SLOWEST} - on(job) group_left() {_TYPICAL}"),
            ],
            "Each job's rank with the most step time outside collectives. Some rank always has: "
            f"act if it is behind by over {thresholds.STRAGGLER_SHARE:.0%} of a step. Look at its "
            "data loading, its syncs, and its GPU's clocks.",
        ),
        graph(
            Box(2, 0, 4, 12, 8),
            "Step time by rank",
            "s",
            {"{{rank}}": q.while_alive(q.ratio(_STEP_TIME, _STEPS))},
            "Ranks that reduce their gradients together take equal steps, whichever is slow. If "
            "all rise at once, see who has the most own work.",
        ),
        graph(
            Box(3, 12, 4, 12, 8),
            "Own work by rank",
            "s",
            {"{{rank}}": _OWN_WORK},
            "Step time outside collectives. One line above the rest is the straggler.",
        ),
        graph(
            Box(4, 0, 12, 12, 8),
            "Collective latency",
            "s",
            {"{{collective}}": q.while_alive(q.mean(m.COLLECTIVE_DURATION, "collective"))},
            "The mean, with the wait for other ranks. If it is high and no rank has more own work "
            "than the rest, the network is slow.",
        ),
        graph(
            Box(5, 12, 12, 12, 8),
            "Collective bytes",
            "Bps",
            {"{{collective}}": q.while_alive(q.rate(m.COLLECTIVE_BYTES, by="collective"))},
            "What all ranks pass in. To send less, accumulate gradients under no_sync or compress "
            "them.",
        ),
        table(
            Box(6, 0, 20, 12, 8),
            "Ops of the whole fleet",
            "job, op",
            [
                Column(
                    "Host time each second",
                    "s",
                    q.while_alive(q.top(f'{rules.FLEET_OP_TIME}{{job=~"$job"}}', 20)),
                )
            ],
            "Summed over all of a job's ranks, whatever instance is chosen. It reads a recording "
            "rule, so it is cheap at any size, and empty until deploy/rules.yml is loaded.",
        ),
        table(
            Box(7, 12, 20, 12, 8),
            "GPUs",
            "instance, rank, device, UUID, model",
            [
                Column(
                    "In use",
                    "short",
                    q.or_none(
                        f"max without (job) ({q.series(m.GPU_INFO, filtered=False)})", "device"
                    ),
                )
            ],
            "Which GPU each rank uses. Look the straggler's UUID up in dcgm-exporter's metrics for "
            "throttling and errors.",
        ),
    ],
    filters=(),
)
