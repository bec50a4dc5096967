"""A recording as text: for each host, JSON that is compressed and then in Base64.

Rows are stored as the arena holds them. So a change to a table's key, to a layout, or to the
phases or activities takes a new VERSION, and a migration from the one before.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from obsrt.record.history import SlowStep, Steps
from obsrt.record.keys import ACTIVITIES, PHASES
from obsrt.record.recording import Host, Part, Recording, merge
from obsrt.record.rows import Rows, key_text, parse_key

VERSION = 1
MAX_BYTES = 512 * 2**20
"""Of all hosts' JSON, which is about 200 KiB for a rank."""


@dataclass
class _Part:
    rows: dict[str, list[int]]
    run: str
    history: Sequence[Steps]
    slow_steps: Sequence[SlowStep]


@dataclass
class _Stored:
    host: Host
    parts: dict[str, _Part]


def pack_host(host: Host) -> str:
    parts = {
        rank: _Part({key_text(key): row for key, row in part.rows.items()}, *part[1:])
        for rank, part in host.parts.items()
    }
    content = {"host": msgspec.to_builtins(replace(host, parts={})), "parts": parts}
    # Not msgspec's JSON, which refuses the surrogates that stand for odd bytes in a file's name.
    text = json.dumps(content, default=vars, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 3)).decode()


def pack(recording: Recording) -> list[str]:
    return [pack_host(replace(each, quotes=each.quoted)) for each in recording.recorded]


def unpack(packed: Sequence[str]) -> Recording:
    """Raises ValueError."""
    if not packed:
        raise ValueError("it has no host")
    texts, room = [], MAX_BYTES
    for each in packed:  # all of them first, so that damage is found at once
        inflater = zlib.decompressobj()
        try:
            texts.append(inflater.decompress(base64.b64decode(each), room + 1))
        except zlib.error as error:
            raise ValueError(error) from None
        if (room := room - len(texts[-1])) < 0:
            raise ValueError(f"it unpacks to over {MAX_BYTES // 2**20} MiB")
        if not inflater.eof:
            raise ValueError("it is cut short")
    return merge(Recording((_host(json.loads(texts.pop())),)) for _ in packed)


def _host(content: Any) -> Host:
    stored = msgspec.convert(content, _Stored, str_keys=True)
    return replace(stored.host, parts={rank: _part(each) for rank, each in stored.parts.items()})


def _part(stored: _Part) -> Part:
    rows = Rows()
    for text, row in stored.rows.items():
        key, width = parse_key(text.encode())
        if len(row) != width:
            raise ValueError(f"a row of {key[0]} has {len(row)} counters, and not {width}")
        rows[key] = row
    steps = (*stored.history, *(each.step for each in stored.slow_steps))
    if any(x.steps < 1 or len(x.times) != len(PHASES) * len(ACTIVITIES) for x in steps):
        raise ValueError("the record of a step is not whole")
    return Part(rows, stored.run, stored.history, stored.slow_steps)
