"""Sampled stacks as source lines and as a flame graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from obsrt.analysis.finding import line_at
from obsrt.analysis.results import Box, FunctionTime, LineTime
from obsrt.record.figures import Sampled
from obsrt.record.keys import PHASES, UNKNOWN_SITE, FrameKey, Site
from obsrt.record.quotes import Quotes
from obsrt.record.sites import Owner, site_under
from obsrt.record.snapshot import Snapshot

MAX_LINES = MAX_FUNCTIONS = 100
LEAST_SHARE = 0.002  # of a box in the flame graph


@dataclass(eq=False)
class Call:
    """A frame. Its site is found as a copy's is: the nearest line outside torch."""

    frame: FrameKey
    owner: Owner  # of its file
    site: Site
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
    def __init__(self, snapshot: Snapshot, quotes: Quotes) -> None:
        """In seconds for the whole run."""
        in_step = snapshot.steps.count > 0
        phases = dict.fromkeys(PHASES, 0.0)
        for time, seconds in snapshot.times.items():
            if time.in_step == in_step and time.activity != "obsrt":  # which is on no line
                phases[time.phase] += seconds
        frames = {key: row for key, row in snapshot.frames.items() if key.in_step == in_step}
        self._frames, self._whole = _scaled(frames, phases), sum(phases.values())
        self._quotes = quotes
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
            file = self._quotes.file(key.file)
            outer = parent.site if parent else UNKNOWN_SITE
            site = site_under(outer, Site(file.name, key.line, key.function), self._quotes.owner)
            # A comprehension is a function of its own, on the same line.
            site = first.setdefault((site.file, site.line, site.caller and site.caller[:2]), site)
            yield (call := Call(key, file.owner, site, self._frames[key], parent))
            unvisited += ((each, call) for each in self._children[key.node])

    def by_site(self, seconds: Callable[[Sampled], float]) -> dict[Site, float]:
        sums: dict[Site, float] = defaultdict(float)
        for call in self.calls:
            sums[call.site] += seconds(call.sampled)
        return sums

    def lines(self, scale: float) -> list[LineTime]:
        own = self.by_site(lambda sampled: sampled.own_seconds * scale)
        python = self.by_site(lambda sampled: sampled.own_python_seconds * scale)
        return [
            LineTime(**line_at(site, self._quotes), seconds=own[site], python_seconds=python[site])
            for site in sorted(own, key=lambda site: -own[site])[:MAX_LINES]
            if own[site]
        ]

    def functions(self, scale: float) -> list[FunctionTime]:
        rows: dict[tuple[str, str], FunctionTime] = {}
        for call in self.calls:
            key = file, function = call.frame.file, call.frame.function
            row = rows.setdefault(key, FunctionTime(function, self._label(file), 0.0, 0.0))
            row.own_seconds += call.sampled.own_seconds * scale
            if all((each.frame.file, each.frame.function) != key for each in call.above()):
                row.seconds += call.sampled.seconds * scale  # once, if it calls itself
        return sorted(rows.values(), key=lambda x: (-x.own_seconds, -x.seconds))[:MAX_FUNCTIONS]

    def flame(self, scale: float) -> Box:
        return Box("all", self._whole * scale, self._boxes("", scale))

    def _boxes(self, parent: str, scale: float) -> list[Box]:
        return [
            Box(
                f"{key.function} ({self._label(key.file, key.line)})",
                seconds * scale,
                self._boxes(key.node, scale),
                self._quotes.owner(key.file) is Owner.USER,
            )
            for key in sorted(self._children[parent], key=lambda key: (key.file, key.line))
            if (seconds := self._frames[key].seconds) >= LEAST_SHARE * self._whole
        ]

    def _label(self, file: str, line: int = 0) -> str:
        return Site(self._quotes.file(file).name, line).label
