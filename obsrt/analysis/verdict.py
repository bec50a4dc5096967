"""An anatomy in one sentence."""

from collections.abc import Mapping
from typing import Any

from obsrt.base.text import duration

NOTABLE_SHARE = 0.2

PHASE_WORDS = {
    "data": "waiting for data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "code outside the model",
}
ACTIVITY_WORDS = {
    "ops": "ops",
    "loader": "the loader",
    "copies": "copies between devices",
    "syncs": "waiting for the device",
    "collectives": "collectives",
    "gc": "garbage collection",
    "compile": "compiling",
    "python": "Python outside any op",
    "threads": "waiting for other threads' ops",
    "obsrt": "obsrt itself",
}
_NOTABLE = [
    name for name in ACTIVITY_WORDS if name not in ("ops", "loader")
]  # the phase says those


def verdict(anatomy: Mapping[str, Any]) -> str:
    whole, phases, activities = anatomy["seconds"], anatomy["phases"], anatomy["activities"]
    phase, activity = max(phases, key=phases.get), max(_NOTABLE, key=activities.get)
    subject = (
        "A step takes"
        if anatomy["per"] == "step"
        else "After start-up, the threads that run a model have spent"
    )
    text = f"{subject} {duration(whole)}, {phases[phase] / whole:.0%} of it in {PHASE_WORDS[phase]}"
    if activities[activity] >= NOTABLE_SHARE * whole:
        text += f"; {activities[activity] / whole:.0%} goes to {ACTIVITY_WORDS[activity]}"
        line = max(anatomy["lines"], key=lambda each: each["python_seconds"], default=None)
        if activity == "python" and line and line["line"] and _is_most(line, anatomy):
            text += f", mostly at {line['site']}"
    device = anatomy["device"]
    if device and not device["simulated"]:
        text += f"; the {device['limit']} sets the pace"
    return text + "."


def _is_most(line: Mapping[str, Any], anatomy: Mapping[str, Any]) -> bool:
    return bool(line["python_seconds"] > anatomy["activities"]["python"] / 2)
