"""Merges the anatomies of a job's hosts into one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from obsrt.analysis.verdict import verdict
from obsrt.record.keys import ACTIVITIES, PHASES
from obsrt.views.report.document import Report

Weighted = Sequence[tuple[Report, float]]


def merged_anatomy(reports: Sequence[Report]) -> Report | None:
    """The mean step of the hosts that timed any. If none did, their times are added."""
    known = [(each["anatomy"], each["steps"] or 1) for each in reports if each["anatomy"]]
    if not known:
        return None
    stepping = [(anatomy, steps) for anatomy, steps in known if anatomy["per"] == "step"]
    hosts = _averaging(stepping) or [(anatomy, 1.0) for anatomy, _ in known]
    device = _device(_averaging([(x["device"], weight) for x, weight in hosts if x["device"]]))
    found: Report = {
        "per": "step" if stepping else "run",
        **_sums(hosts, ["seconds"]),
        "phases": _sums(_members(hosts, "phases"), PHASES),
        "activities": _sums(_members(hosts, "activities"), ACTIVITIES),
        "times": {x: _sums(_members(_members(hosts, "times"), x), ACTIVITIES) for x in PHASES},
        "modules": sorted(
            _rows(hosts, "modules", ["forward_seconds", "backward_seconds"], _module),
            key=lambda row: -row["forward_seconds"] - row["backward_seconds"],
        ),
        "lines": sorted(
            _rows(hosts, "lines", ["seconds", "python_seconds"], _line), key=lambda x: -x["seconds"]
        ),
        "flame": _box(_members(hosts, "flame")),
        "device": device,
        "slow_steps": sorted(
            (step for each, _ in hosts for step in each["slow_steps"]), key=lambda x: -x["seconds"]
        ),
    }
    agreed = device if device and device["limit"] else None
    return {"verdict": verdict({**found, "device": agreed}), **found}


def _averaging(parts: Weighted) -> Weighted:
    whole = sum(weight for _, weight in parts)
    return [(part, weight / whole) for part, weight in parts]


def _members(parts: Weighted, name: str) -> Weighted:
    return [(part[name], weight) for part, weight in parts]


def _sums(parts: Weighted, names: Iterable[str]) -> Report:
    return {name: sum(part[name] * weight for part, weight in parts) for name in names}


def _groups(parts: Weighted, table: str, identity: Callable[[Report], object]) -> list[Weighted]:
    groups: dict[object, list[tuple[Report, float]]] = defaultdict(list)
    for part, weight in parts:
        for row in part[table]:
            groups[identity(row)].append((row, weight))
    return list(groups.values())


def _rows(
    parts: Weighted, table: str, amounts: Sequence[str], identity: Callable[[Report], object]
) -> list[Report]:
    return [{**rows[0][0], **_sums(rows, amounts)} for rows in _groups(parts, table, identity)]


def _module(row: Report) -> object:
    return row["module"], row["kind"]


def _line(row: Report) -> object:
    return tuple((at["file"], at["line"]) for at in (row, row["caller"]) if at)


def _box(boxes: Weighted) -> Report:
    children = list(map(_box, _groups(boxes, "children", lambda box: box["name"])))
    return {"name": boxes[0][0]["name"], **_sums(boxes, ["value"]), "children": children}


def _device(devices: Weighted) -> Report | None:
    """No limit is named if the hosts disagree on it."""
    if not devices:
        return None
    limits = {device["limit"] for device, _ in devices}
    return {
        "phases": _sums(_members(devices, "phases"), PHASES),
        "limit": limits.pop() if len(limits) == 1 else None,
        "simulated": any(device["simulated"] for device, _ in devices),
    }
