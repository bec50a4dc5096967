"""What a report must hold for the views to read it."""

import math
from typing import Any

from obsrt.record.history import Steps
from obsrt.record.keys import ACTIVITIES, PHASES
from obsrt.views.report.gated import COUNTS

DROPPED = ("rows", "steps")

_PLACE = {"site": str, "file": str, "line": int, "function": str, "source": str}
_LINE = {**_PLACE, "caller": (_PLACE, None)}
_PHASES = dict.fromkeys(PHASES, float)
_ACTIVITIES = dict.fromkeys(ACTIVITIES[: ACTIVITIES.index("python") + 1], float)  # of any report
_BOX: dict[str, Any] = {"name": str, "value": float}
_BOX["children"] = [_BOX]

_ANATOMY = {
    "verdict": str,
    "per": {"step", "run"},
    "seconds": float,
    "phases": _PHASES,
    "activities": _ACTIVITIES,
    "times": dict.fromkeys(PHASES, _ACTIVITIES),
    "modules": [{"module": str, "kind": str, "forward_seconds": float, "backward_seconds": float}],
    "lines": [{**_LINE, "seconds": float, "python_seconds": float}],
    "flame": _BOX,
    "device": ({"phases": _PHASES, "limit": {"host", "device"}, "simulated": bool}, None),
    "slow_steps": [
        {
            "rank": str,
            "step": int,
            **dict.fromkeys(("ended", "seconds", "usual_seconds"), float),
            "phases": _PHASES,
            "activities": _ACTIVITIES,
        }
    ],
}

REPORT = {
    "build": {"version": str, "torch": str, "probe": str},
    "seconds": float,
    "steps": int,
    "step_seconds": (float, None),
    "per_step": {
        **dict.fromkeys(("copies", "copy_bytes", "syncs", "sync_wait_seconds"), float),
        "placement_warnings": float,
        "data_wait_seconds": (float, None),
    },
    "findings": [
        {
            **dict.fromkeys(("kind", "title", "detail", "advice", "cause"), str),
            "inner": (_PLACE, None),
            "can_change": bool,
            "ranks": [str],
            **_LINE,
            "seconds": float,
            "wait_seconds": float,
        }
    ],
    "ops": [{"op": str, "device": str, "calls": int, "seconds": float}],
    "copies": [
        {
            **dict.fromkeys(("src", "dst", "cause", "site"), str),
            "calls": int,
            "bytes": int,
            "seconds": float,
        }
    ],
    "syncs": [{"op": str, "device": str, "site": str, "calls": int, "seconds": float}],
    "anatomy": (_ANATOMY, None),
    "folded": int,
    "dropped": dict.fromkeys(DROPPED, int),
    "per_line": ([{**_LINE, **dict.fromkeys(COUNTS, float)}], None),
    "peak_memory_bytes": (int, None),
    "history": [
        {"rank": str, **{k: x for k, x in Steps.__annotations__.items() if x in (int, float)}}
    ],
    "memory": [
        {
            "rank": str,
            "device": str,
            **dict.fromkeys(("level_bytes", "peak_bytes", "highest_peak_bytes"), int),
            "capacity_bytes": (int, None),
        }
    ],
    "ranks": [
        {
            "rank": str,
            **dict.fromkeys(("ops", "steps"), int),
            "step_seconds": (float, None),
            "collective_seconds": float,
        }
    ],
}


def check(value: Any, shape: Any, where: str = "") -> None:
    """Raises ValueError. In a shape, `(x, None)` is an optional x, and a set lists the choices."""
    if isinstance(shape, tuple):
        if value is not None:
            check(value, shape[0], where)
    elif isinstance(shape, dict) and isinstance(value, dict):
        for name, member in shape.items():
            if name not in value:
                raise ValueError(f"{where}.{name} is missing".lstrip("."))
            check(value[name], member, f"{where}.{name}")
    elif isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            check(item, shape[0], f"{where}[{index}]")
    elif not (
        (shape in (str, bool) and isinstance(value, shape))
        or (isinstance(shape, set) and isinstance(value, str) and value in shape)
        or (shape in (int, float) and type(value) in (int, shape) and 0 <= float(value) < math.inf)
    ):
        raise ValueError(f"{where.lstrip('.') or 'its content'} cannot be {value!r:.60}")
