"""Answers `obsrt stacks`: asks the host's processes where they are, and waits for them a little."""

import json
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from obsrt.hub.collect.process_states import Reading, in_order, state_of
from obsrt.hub.collect.processes import Living, is_stopped
from obsrt.hub.serve.endpoint import DeclinedError
from obsrt.record import stack_buffer
from obsrt.views.stacks import STALE_SECONDS, stacks

STACKS_PATH = "/stacks"
MAX_CHARACTERS = 2 * 2**20
FIRST_SECONDS = 1.0
"""For a process that has recorded nothing so far. It may be a launcher that never will."""

_POLL_SECONDS = 0.05


class StackTaker:
    def __init__(self, living: Callable[[], list[Living]], probe: str) -> None:
        self._living, self._probe = living, probe

    def take(self, asked: Any, is_wanted: Callable[[], bool]) -> bytes:
        if self._probe == "python":
            why = "The job runs on the Python probe, which cannot read stacks. See `obsrt doctor`."
            raise DeclinedError(HTTPStatus.CONFLICT, why)
        processes, started = in_order(self._living()), time.monotonic()
        due = [(each, stack_buffer.ask(each.arena)) for each in processes]
        while due and is_wanted():
            time.sleep(_POLL_SECONDS)
            due = [each for each in due if _is_due(*each, time.monotonic() - started)]
        lines, left = [], MAX_CHARACTERS
        for line in stacks([state_of(Reading.at(each)) for each in processes]):
            if (left := left - len(line) - 1) < 0:
                lines.append("The rest is left out, since there is too much.")
                break
            lines.append(line)
        return json.dumps({"lines": lines}).encode()


def _is_due(process: Living, request: int, waited: float) -> bool:
    seen = stack_buffer.read(process.arena)
    if waited > (STALE_SECONDS if seen else FIRST_SECONDS) or (seen and seen.answers >= request):
        return False
    return process.is_alive() and not is_stopped(process.pid)
