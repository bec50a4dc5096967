"""A snapshot as the figures that the page and `obsrt top` both draw."""

from obsrt.analysis.anatomy import anatomy
from obsrt.analysis.run import total
from obsrt.analysis.stall import finding_of
from obsrt.record.snapshot import Snapshot
from obsrt.views.live.history import history
from obsrt.views.live.job import Job, describe
from obsrt.views.live.tables import Json, count_tables, mean_step, step_tables

_BREAKDOWN = ("per", "seconds", "phases", "activities", "device")  # none has source text or stacks


def view(snapshot: Snapshot, job: Job, *, with_source: bool) -> Json:
    ops = list(snapshot.ops.values())
    copies = snapshot.copies.items()
    found = anatomy(snapshot)
    return {
        "build": snapshot.build._asdict(),
        "seconds": snapshot.seconds,
        "job": describe(job, with_messages=with_source),
        "stall": _stall(snapshot),
        "verdict": found["verdict"] if found else _why_no_anatomy(snapshot),
        "anatomy": found
        and {**{x: found[x] for x in _BREAKDOWN}, "flame": found["flame"] if with_source else None},
        "step_seconds": mean_step(snapshot),
        "totals": {
            "ops": sum(row.count for row in ops),
            # Ranks take each step together.
            "steps": max(x.steps_ended for x in snapshot.ranks.values() or [snapshot]),
            "syncs": total(snapshot.syncs.values()).calls,
            "warnings": total(snapshot.warnings.values()).calls,
            "errors": total(snapshot.errors.values()).calls,
            "copies": total(snapshot.copies.values()).calls,
            "uploaded": sum(row.bytes for key, row in copies if key.src == "cpu"),
            "downloaded": sum(row.bytes for key, row in copies if key.dst == "cpu"),
            "between": sum(row.bytes for key, row in copies if "cpu" not in (key.src, key.dst)),
        },
        "latency": {
            "bounds": ops[0].bounds if ops else [],
            "counts": list(map(sum, zip(*(row.counts for row in ops), strict=True))),
        },
        "memory": _memory(snapshot),
        "history": history(snapshot),
        "tables": list(count_tables(snapshot, found, job.start_up, with_source)),
        "step_tables": list(step_tables(snapshot, found, with_source)),
    }


def _stall(snapshot: Snapshot) -> str:
    """The one that lasts, if any."""
    lasting = (finding_of(key, row) for key, row in snapshot.stalls.items() if not row.is_over)
    return " ".join(f"Stalled. {each.title}: {each.detail}" for each in lasting)


def _why_no_anatomy(snapshot: Snapshot) -> str:
    if snapshot.build.probe == "python":
        why = "the Python probe takes none. Run obsrt doctor to check the native probe"
    elif snapshot.steps.count:
        why = "no part of a step has been timed"
    else:
        why = "neither a step nor a module has been timed"
    return f"There is no breakdown of the time: {why}."


def _memory(snapshot: Snapshot) -> list[Json]:
    states = {(key.device, key.state): value for key, value in snapshot.memory.items()}
    return [
        {"device": device, "used": used}
        | {name: states.get((device, name)) for name in ("total", "step_peak")}
        for (device, state), used in sorted(states.items())
        if state in ("resident", "allocated")
    ]
