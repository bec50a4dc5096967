"""Sampled stacks as source lines and as a flame graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from obsrt.record import sites
from obsrt.record.figures import Sampled
from obsrt.record.keys import PHASES, UNKNOWN_SITE, FrameKey, Site
from obsrt.record.snapshot import Snapshot

Json = dict[str, Any]

MAX_LINES = 100
LEAST_SHARE = 0.002  # of a box in the flame graph


@dataclass(eq=False)
class Call:
    """A frame. Its site is found as a copy's is: the nearest line outside torch."""

    file: str
    site: Site
    in_step: bool
    sampled: Sampled
    parent: Call | None

    def above(self) -> Iterator[Call]:
        call = self.parent
        while call:
            yield call
            call = call.parent


def standing_out(amounts: Mapping[Site, float], whole: float | None = None) -> Site:
    """The line that has over half of the whole, which is by default the sum of those above 0."""
    site = max(amounts, key=amounts.__getitem__, default=UNKNOWN_SITE)
    whole = sum(max(0, each) for each in amounts.values()) if whole is None else whole
    return site if amounts.get(site, 0) > whole / 2 else UNKNOWN_SITE


def _scaled(
    frames: Mapping[FrameKey, Sampled], phases: Mapping[str, float]
) -> dict[FrameKey, Sampled]:
    """The samples give only shares of each phase, whose time is known. The result has no phases."""
    sampled: dict[str, float] = defaultdict(float)
    for key, row in frames.items():
        sampled[key.phase] += 0 if key.parent else row.seconds
    nodes: dict[str, tuple[FrameKey, Sampled]] = {}
    for key, row in frames.items():
        if key.node and sampled[key.phase]:
            first, known = nodes.get(key.node) or (key, Sampled(0, 0, 0))
            nodes[key.node] = first, known.plus(row, phases[key.phase] / sampled[key.phase])
    return dict(nodes.values())


class Stacks:
    def __init__(self, snapshot: Snapshot) -> None:
        """In seconds for the whole run."""
        in_step = snapshot.steps.count > 0
        phases = dict.fromkeys(PHASES, 0.0)
        for time, seconds in snapshot.times.items():
            if time.in_step == in_step and time.activity != "obsrt":  # which is on no line
                phases[time.phase] += seconds
        frames = {key: row for key, row in snapshot.frames.items() if key.in_step == in_step}
        self._frames, self._whole = _scaled(frames, phases), sum(phases.values())
        self._children: dict[str, list[FrameKey]] = defaultdict(list)
        for key in self._frames:
            self._children[key.parent].append(key)
        self.calls = list(self._calls())
        """Each comes before those that it makes."""

    def _calls(self) -> Iterator[Call]:
        first: dict[object, Site] = {}
        unvisited: list[tuple[FrameKey, Call | None]] = [(key, None) for key in self._children[""]]
        while unvisited:
            key, parent = unvisited.pop()
            outer = parent.site if parent else UNKNOWN_SITE
            site = sites.site_under(outer, Site(key.file, key.line, key.function))
            # A comprehension is a function of its own, on the same line.
            site = first.setdefault((site.file, site.line, site.caller and site.caller[:2]), site)
            yield (call := Call(key.file, site, key.in_step, self._frames[key], parent))
            unvisited += ((each, call) for each in self._children[key.node])

    def by_site(self, seconds: Callable[[Sampled], float]) -> dict[Site, float]:
        sums: dict[Site, float] = defaultdict(float)
        for call in self.calls:
            sums[call.site] += seconds(call.sampled)
        return sums

    def lines(self, scale: float) -> list[Json]:
        own = self.by_site(lambda sampled: sampled.own_seconds * scale)
        python = self.by_site(lambda sampled: sampled.own_python_seconds * scale)
        return [
            {**sites.as_json(site), "seconds": own[site], "python_seconds": python[site]}
            for site in sorted(own, key=lambda site: -own[site])[:MAX_LINES]
            if own[site]
        ]

    def flame(self, scale: float) -> Json:
        """A tree of `name`, `value` (seconds, with its children's) and `children`."""
        return {"name": "all", "value": self._whole * scale, "children": self._boxes("", scale)}

    def _boxes(self, parent: str, scale: float) -> list[Json]:
        return [
            {
                "name": f"{key.function} ({Site(key.file, key.line).label})",
                "value": seconds * scale,
                "children": self._boxes(key.node, scale),
            }
            for key in sorted(self._children[parent], key=lambda key: (key.file, key.line))
            if (seconds := self._frames[key].seconds) >= LEAST_SHARE * self._whole
        ]
