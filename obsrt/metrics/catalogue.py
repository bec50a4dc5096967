"""Every metric, defined once. The collector, the dashboards and the manual are made from this."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from obsrt.snapshot import OTHER, OTHER_SITE, Site, Snapshot

Kind = Literal["counter", "gauge", "histogram"]
Series = Mapping[Any, Any]
"""A number or a `Histogram` for each tuple of label values."""


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    labels: tuple[str, ...]
    help: str
    read: Callable[[Snapshot], Series]


CATALOGUE: list[Metric] = []


def _define(
    name: str, kind: Kind, labels: str, help: str, read: Callable[[Snapshot], Series]
) -> Metric:
    CATALOGUE.append(Metric(name, kind, tuple(labels.split()), help, read))
    return CATALOGUE[-1]


def _tallied(name: str, labels: str, help: str, table: str, amount: str = "calls") -> Metric:
    """A counter that sums one of a snapshot's tables over the labels that it leaves out."""

    def read(snapshot: Snapshot) -> Series:
        series: dict[tuple[str, ...], float] = defaultdict(int, {} if labels else {(): 0})
        for key, tally in getattr(snapshot, table).items():
            values = (getattr(key, label) for label in labels.split())
            series[tuple(v.label if isinstance(v, Site) else v for v in values)] += getattr(
                tally, amount
            )
        return series

    return _define(name, "counter", labels, help, read)


def _data_wait(snapshot: Snapshot) -> Series:
    waits = snapshot.data_waits.values()
    return {(): sum(row.seconds for row in waits)} if waits else {}


def _folded(snapshot: Snapshot) -> Series:
    tables: tuple[Series, ...] = (
        snapshot.copies,
        snapshot.syncs,
        snapshot.warnings,
        snapshot.errors,
    )
    sites = sum(row.calls for rows in tables for k, row in rows.items() if k.site == OTHER_SITE)
    return {(): sites + sum(row.count for key, row in snapshot.ops.items() if OTHER in key)}


OP_DURATION = _define(
    "obsrt_op_duration_seconds",
    "histogram",
    "op device",
    "Host time of each op that the program or autograd called, failed calls included.",
    lambda snapshot: snapshot.ops,
)
OP_DEVICE_DURATION = _define(
    "obsrt_op_device_duration_seconds",
    "histogram",
    "op device",
    "Time on the accelerator of a sample of the ops.",
    lambda snapshot: snapshot.device_durations,
)
OP_ERRORS = _define(
    "obsrt_op_errors_total",
    "counter",
    "op device",
    "Ops that raised an exception.",
    lambda snapshot: snapshot.op_errors,
)
ALL_OP_ERRORS = _define(
    "obsrt_all_op_errors_total",
    "counter",
    "",
    "Ops that raised an exception, in one series that starts at zero.",
    lambda snapshot: {(): sum(snapshot.op_errors.values())},
)

COPIES = _tallied("obsrt_copies_total", "src dst cause", "Copies between devices.", "copies")
COPY_BYTES = _tallied(
    "obsrt_copy_bytes_total", "src dst cause", "Bytes copied between devices.", "copies", "bytes"
)
COPY_DURATION = _define(
    "obsrt_copy_duration_seconds",
    "histogram",
    "src dst",
    "Host time of each copy, without its wait for earlier work on the device.",
    lambda snapshot: snapshot.copy_durations,
)
SITE_COPIES = _tallied(
    "obsrt_site_copies_total", "src dst cause site", "Copies, by source line.", "copies"
)
SITE_COPY_BYTES = _tallied(
    "obsrt_site_copy_bytes_total",
    "src dst cause site",
    "Bytes copied, by source line.",
    "copies",
    "bytes",
)
ALL_COPIES = _tallied(
    "obsrt_all_copies_total", "", "Copies, in one series that starts at zero.", "copies"
)
ALL_COPY_BYTES = _tallied(
    "obsrt_all_copy_bytes_total",
    "",
    "Bytes copied, in one series that starts at zero.",
    "copies",
    "bytes",
)

SYNCS = _tallied(
    "obsrt_syncs_total", "op device site", "Times that the host waited for a device.", "syncs"
)
SYNC_WAIT = _tallied(
    "obsrt_sync_wait_seconds_total",
    "op device site",
    "Time that the host waited for a device.",
    "syncs",
    "seconds",
)
ALL_SYNCS = _tallied(
    "obsrt_all_syncs_total", "", "Syncs, in one series that starts at zero.", "syncs"
)
ALL_SYNC_WAIT = _tallied(
    "obsrt_all_sync_wait_seconds_total",
    "",
    "Time in syncs, in one series that starts at zero.",
    "syncs",
    "seconds",
)

PLACEMENT_WARNINGS = _tallied(
    "obsrt_placement_warnings_total",
    "op src dst site",
    "Inputs that the warn policy copied to their op's device.",
    "warnings",
)
PLACEMENT_ERRORS = _tallied(
    "obsrt_placement_errors_total",
    "op src dst site",
    "Ops that were refused because an argument was on another device.",
    "errors",
)
ALL_PLACEMENT_WARNINGS = _tallied(
    "obsrt_all_placement_warnings_total",
    "",
    "Placement warnings, in one series that starts at zero.",
    "warnings",
)
ALL_PLACEMENT_ERRORS = _tallied(
    "obsrt_all_placement_errors_total",
    "",
    "Placement errors, in one series that starts at zero.",
    "errors",
)

STEP_DURATION = _define(
    "obsrt_step_duration_seconds",
    "histogram",
    "",
    "Time from one optimizer step to the next, or inside obsrt.step().",
    lambda snapshot: {(): snapshot.steps} if snapshot.steps.count else {},
)
DATA_WAIT = _define(
    "obsrt_data_wait_seconds_total",
    "counter",
    "",
    "Time spent waiting for a DataLoader, starting its workers included.",
    _data_wait,
)
QUEUE_DEPTH = _define(
    "obsrt_executor_queue_depth",
    "gauge",
    "",
    "Ops that are queued or running on executors.",
    lambda snapshot: {(): snapshot.queue_depth},
)
QUEUE_WAIT = _define(
    "obsrt_executor_queue_wait_seconds",
    "histogram",
    "",
    "Time from asking an executor for an op to its turn, a wait for room in the queue included.",
    lambda snapshot: {(): snapshot.queue_waits} if snapshot.queue_waits else {},
)
FUNCTION_CACHE_HITS = _tallied(
    "obsrt_function_cache_hits_total",
    "function",
    "Calls of a function that found the graph for their signature.",
    "cache_hits",
)
FUNCTION_TRACES = _tallied(
    "obsrt_function_traces_total", "function", "Times that a function was captured.", "traces"
)
FUNCTION_COMPILE_TIME = _define(
    "obsrt_function_compile_seconds_total",
    "counter",
    "function stage",
    "Time to capture, optimize and place a function (trace), and in torch.compile (jit).",
    lambda snapshot: {
        (key.function, stage): row.seconds
        for stage, table in (("trace", snapshot.traces), ("jit", snapshot.jit_compiles))
        for key, row in table.items()
    },
)
PASS_TIME = _tallied(
    "obsrt_graph_pass_seconds_total",
    "graph_pass",
    "Time in each built-in pass and each plugin's optimizer.",
    "passes",
    "seconds",
)
PASS_NODES_REMOVED = _tallied(
    "obsrt_graph_pass_nodes_removed_total",
    "graph_pass",
    "Ops that each pass took out of graphs.",
    "passes",
    "bytes",
)
FILESYSTEM_BYTES = _tallied(
    "obsrt_filesystem_bytes_total",
    "scheme operation",
    "Bytes of graphs, checkpoints and reports that were read or written.",
    "file_bytes",
    "bytes",
)
FILESYSTEM_DURATION = _define(
    "obsrt_filesystem_duration_seconds",
    "histogram",
    "scheme operation",
    "Time of each open, read, write and stat on a filesystem.",
    lambda snapshot: snapshot.file_durations,
)
DEVICE_MEMORY = _define(
    "obsrt_device_memory_bytes",
    "gauge",
    "device state",
    "Memory: allocated, reserved and total on an accelerator; resident and total on the CPU.",
    lambda snapshot: snapshot.memory,
)
FOLDED = _define(
    "obsrt_folded_events_total",
    "counter",
    "",
    "Events that were counted under the label value other, because a cap was reached.",
    _folded,
)
BUILD_INFO = _define(
    "obsrt_build_info",
    "gauge",
    "version torch probe",
    "Always 1. The labels give the versions of obsrt and torch, and the probe in use.",
    lambda snapshot: {snapshot.build: 1},
)
