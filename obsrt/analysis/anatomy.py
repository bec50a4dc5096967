"""Where the time goes: by phase, activity, module and line. See docs/anatomy.md."""

from collections import defaultdict
from collections.abc import Mapping

from obsrt.analysis.present import present
from obsrt.analysis.results import Anatomy, DeviceTime, ModuleTime, SlowStep
from obsrt.analysis.run import Runs
from obsrt.analysis.stacks import Stacks
from obsrt.analysis.verdict import verdict
from obsrt.record.keys import ACTIVITIES, PHASES
from obsrt.record.recording import Recording
from obsrt.record.snapshot import Snapshot

MAX_MODULES, MAX_SLOW_STEPS = 2000, 256
DEVICE_BOUND_SHARE = 0.5


def anatomy(recording: Recording, runs: Runs) -> Anatomy | None:
    """In seconds for each step, or for the whole run if no step was timed."""
    snapshot = recording.snapshot
    steps = snapshot.steps.count
    in_step, scale = steps > 0, 1 / (steps or 1)
    times = {phase: dict.fromkeys(ACTIVITIES, 0.0) for phase in PHASES}
    for key, seconds in snapshot.times.items():
        if key.in_step == in_step:
            times[key.phase][key.activity] += seconds * scale
    phases = {phase: sum(each.values()) for phase, each in times.items()}
    if not (whole := sum(phases.values())):
        return None
    stacks = Stacks(snapshot, next(iter(runs.values())).tree)
    found = Anatomy(
        per="step" if in_step else "run",
        seconds=whole,
        phases=phases,
        activities={name: sum(each[name] for each in times.values()) for name in ACTIVITIES},
        times=times,
        modules=_modules(snapshot, in_step, scale, phases["forward"]),
        lines=stacks.lines(scale, recording.quotes),
        functions=stacks.functions(scale),
        flame=stacks.flame(scale),
        device=_device(snapshot, times),
        slow_steps=_slow_steps(snapshot),
        present=present(runs, recording.quotes),
    )
    found.verdict = verdict(found)
    return found


def _modules(snapshot: Snapshot, in_step: bool, scale: float, forward: float) -> list[ModuleTime]:
    """All of the forward phase is some module's, so the samples give only the shares of it."""
    own = {key: seconds for key, seconds in snapshot.modules.items() if key.in_step == in_step}
    sampled = sum(seconds for key, seconds in own.items() if key.phase == "forward")
    rows: dict[tuple[str, str], ModuleTime] = {}
    for key, seconds in own.items():
        row = rows.setdefault(key[:2], ModuleTime(key.path, key.kind, 0.0, 0.0))
        if key.phase == "forward":
            row.forward_seconds += seconds * forward / sampled
        else:
            row.backward_seconds += seconds * scale
    return sorted(rows.values(), key=lambda row: -row.seconds)[:MAX_MODULES]


def _device(snapshot: Snapshot, times: Mapping[str, Mapping[str, float]]) -> DeviceTime | None:
    if not snapshot.device_steps or not (timed := sum(snapshot.device_times.values())):
        return None
    phases: dict[str, float] = defaultdict(float, dict.fromkeys(PHASES, 0.0))
    for key, seconds in snapshot.device_times.items():
        phases[key.phase] += seconds / snapshot.device_steps
    # A sync hides the queue: the device has caught up by the phase's end, but the host stood still.
    behind = sum(x for key, x in snapshot.device_times.items() if key.is_behind) / timed
    waited = sum(x["syncs"] for x in times.values()) / sum(sum(x.values()) for x in times.values())
    return DeviceTime(
        dict(phases),
        "device" if max(behind, waited) >= DEVICE_BOUND_SHARE else "host",
        any(key.device.startswith("sim") for key in snapshot.device_times),
    )


def _slow_steps(snapshot: Snapshot) -> list[SlowStep]:
    found = [(rank, *each) for rank, part in snapshot.by_rank.items() for each in part.slow_steps]
    return [
        SlowStep(
            rank=rank,
            step=step.first,
            ended=step.ended,
            seconds=step.seconds,
            usual_seconds=usual,
            phases=step.phases,
            activities=step.activities,
        )
        for rank, step, usual in sorted(found, key=lambda each: -each[1].seconds)[:MAX_SLOW_STEPS]
    ]
