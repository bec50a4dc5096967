"""The report's `history`, thinned so that the file stays small however many ranks there are."""

from collections import defaultdict
from functools import reduce
from typing import Any

from obsrt.analysis.memory import capacity_of, devices_of
from obsrt.analysis.run import Run
from obsrt.record.history import Steps
from obsrt.record.snapshot import Snapshot

MAX_ENTRIES = 16_384  # of about 1 KiB each


def history(snapshot: Snapshot) -> list[dict[str, Any]]:
    devices = devices_of(snapshot)
    ranks: list[tuple[str, dict[int, list[Steps]]]] = []
    for rank, part in (snapshot.ranks or {"": snapshot}).items():
        threads: dict[int, list[Steps]] = defaultdict(list)
        for steps in part.history:
            threads[steps.thread].append(steps)
        ranks.append((rank, threads))
    most = _longest_kept([len(each) for _, threads in ranks for each in threads.values()])
    return [
        _entry(rank, steps, devices)
        for rank, threads in ranks
        for steps in sorted(
            (x for each in threads.values() for x in _thinned(each, most)), key=lambda x: x.ended
        )
    ]


def memory(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Of each rank's latest step, the fullest device first."""
    rows = []
    for rank, part in (snapshot.ranks or {"": snapshot}).items():
        steps = Run(part).history
        for device, place in devices_of(part).items() if steps else ():
            level, peak = steps[-1].held(place)
            figures = {"level_bytes": level, "peak_bytes": peak}
            figures["highest_peak_bytes"] = max(each.held(place)[1] for each in steps)
            capacity = {"capacity_bytes": capacity_of(part, device)}
            rows += [{"rank": rank, "device": device, **figures, **capacity}] * bool(peak)
    return sorted(rows, key=lambda row: (row["device"] == "cpu", -row["highest_peak_bytes"]))


def _longest_kept(lengths: list[int]) -> int:
    """Threads share the room equally, and the short ones leave theirs to the rest."""
    room = MAX_ENTRIES
    for index, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - index)):
            return max(share, 1)
        room -= length
    return MAX_ENTRIES


def _thinned(entries: list[Steps], most: int) -> list[Steps]:
    """The latest stay as they are, and earlier ones are joined, so no step is lost."""
    if len(entries) <= most:
        return entries
    earlier, room = entries[: len(entries) - most // 2], most - most // 2
    groups = (
        earlier[len(earlier) * i // room : len(earlier) * (i + 1) // room] for i in range(room)
    )
    return [*(reduce(Steps.then, group) for group in groups), *entries[len(earlier) :]]


def _entry(rank: str, steps: Steps, devices: dict[str, int]) -> dict[str, Any]:
    counts = {name: value for name, value in steps._asdict().items() if name != "times"}
    held = {device: steps.held(place) for device, place in devices.items()}
    counts["memory"] = {
        x: {"level": level, "peak": peak} for x, (level, peak) in held.items() if peak
    }
    return {"rank": rank, **counts, "phases": steps.phases, "activities": steps.activities}
