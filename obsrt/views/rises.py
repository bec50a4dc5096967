"""Matches the lines of two runs, and lists those whose part of a figure rose."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from obsrt.analysis.results import Line, Place
from obsrt.base.text import table

_MAX_LINES, _MAX_SITES = 5, 3


def line_identity(row: Line) -> object:
    """By the line's text, since its number moves with every edit above it."""
    return row.own.source or (os.path.basename(row.own.file), row.own.line)


@dataclass
class _Line:
    """All the lines that have one text."""

    before: float = 0.0
    after: float = 0.0
    places: list[Place] = field(default_factory=list)  # in the second run

    @property
    def name(self) -> str:
        sites = list(dict.fromkeys(at.site for at in self.places))
        shown = ", ".join(sites[:_MAX_SITES]) + ", ..." * (len(sites) > _MAX_SITES)
        return f"{shown}  {self.places[0].source}"


def rises(
    title: str,
    before: Sequence[Line],
    after: Sequence[Line],
    amount: str,
    text: Callable[[float], str],
) -> list[str]:
    """The largest first. The falls are summed up, since a line that was edited is in both."""
    lines: dict[object, _Line] = defaultdict(_Line)
    for row in before:
        lines[line_identity(row)].before += getattr(row, amount)
    for row in after:
        if getattr(row, amount):
            lines[line_identity(row)].after += getattr(row, amount)
            lines[line_identity(row)].places.append(row.own)
    changed = [x for x in lines.values() if text(x.before) != text(x.after)]
    rose = sorted((x for x in changed if x.after > x.before), key=lambda x: x.before - x.after)
    if not rose:
        return []
    groups = [(each.name, [each]) for each in rose[:_MAX_LINES]]
    groups.append(("(other lines that rose)", rose[_MAX_LINES:]))
    groups.append(("(lines that fell, or are gone)", [x for x in changed if x.after < x.before]))
    rows = [
        (text(sum(x.before for x in group)), text(sum(x.after for x in group)), name)
        for name, group in groups
        if group
    ]
    return [f"{title}:", *table([("before", "after", ""), *rows], ">><")]
