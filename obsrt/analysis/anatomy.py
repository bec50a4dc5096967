"""Where the time goes: by phase, activity, module and line. See docs/anatomy.md."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from obsrt.analysis.stacks import Stacks
from obsrt.analysis.verdict import verdict
from obsrt.record.keys import ACTIVITIES, PHASES
from obsrt.record.snapshot import Snapshot

Json = dict[str, Any]

MAX_MODULES = 2000
DEVICE_BOUND_SHARE = 0.5


def anatomy(snapshot: Snapshot) -> Json | None:
    """In seconds for each step, or for the whole run if no step was timed."""
    steps = snapshot.steps.count
    in_step, scale = steps > 0, 1 / (steps or 1)
    times = {phase: dict.fromkeys(ACTIVITIES, 0.0) for phase in PHASES}
    for key, seconds in snapshot.times.items():
        if key.in_step == in_step:
            times[key.phase][key.activity] += seconds * scale
    phases = {phase: sum(each.values()) for phase, each in times.items()}
    if not (whole := sum(phases.values())):
        return None
    stacks = Stacks(snapshot)
    found = {
        "per": "step" if in_step else "run",
        "seconds": whole,
        "phases": phases,
        "activities": {name: sum(each[name] for each in times.values()) for name in ACTIVITIES},
        "times": times,
        "modules": _modules(snapshot, in_step, scale, phases["forward"]),
        "lines": stacks.lines(scale),
        "flame": stacks.flame(scale),
        "device": _device(snapshot, times),
        "slow_steps": _slow_steps(snapshot),
    }
    return {"verdict": verdict(found), **found}


def _modules(snapshot: Snapshot, in_step: bool, scale: float, forward: float) -> list[Json]:
    """All of the forward phase is some module's, so the samples give only the shares of it."""
    own = {key: seconds for key, seconds in snapshot.modules.items() if key.in_step == in_step}
    sampled = sum(seconds for key, seconds in own.items() if key.phase == "forward")
    rows: dict[tuple[str, str], Json] = {}
    for key, seconds in own.items():
        empty = {"module": key.path, "kind": key.kind, "forward_seconds": 0.0}
        row = rows.setdefault(key[:2], {**empty, "backward_seconds": 0.0})
        row[f"{key.phase}_seconds"] += seconds * (
            forward / sampled if key.phase == "forward" else scale
        )
    heaviest = sorted(rows.values(), key=lambda x: -x["forward_seconds"] - x["backward_seconds"])
    return heaviest[:MAX_MODULES]


def _device(snapshot: Snapshot, times: Mapping[str, Mapping[str, float]]) -> Json | None:
    if not snapshot.device_steps or not (timed := sum(snapshot.device_times.values())):
        return None
    phases: dict[str, float] = defaultdict(float, dict.fromkeys(PHASES, 0.0))
    for key, seconds in snapshot.device_times.items():
        phases[key.phase] += seconds / snapshot.device_steps
    # A sync hides the queue: the device has caught up by the phase's end, but the host stood still.
    behind = sum(x for key, x in snapshot.device_times.items() if key.is_behind) / timed
    waited = sum(x["syncs"] for x in times.values()) / sum(sum(x.values()) for x in times.values())
    return {
        "phases": dict(phases),
        "limit": "device" if max(behind, waited) >= DEVICE_BOUND_SHARE else "host",
        "simulated": any(key.device.startswith("sim") for key in snapshot.device_times),
    }


def _slow_steps(snapshot: Snapshot) -> list[Json]:
    found = [
        {
            "rank": rank,
            "step": step.first,
            "ended": step.ended,
            "seconds": step.seconds,
            "usual_seconds": usual,
            "phases": step.phases,
            "activities": step.activities,
        }
        for rank, part in (snapshot.ranks or {"": snapshot}).items()
        for step, usual in part.slow_steps
    ]
    return sorted(found, key=lambda each: -each["seconds"])
