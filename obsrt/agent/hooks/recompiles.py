"""Notes each time that torch.compile has graphs of a function and none fits, and why."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator
from time import perf_counter
from types import FrameType
from typing import Any

from obsrt.base.messages import harmless
from obsrt.base.patches import Patches
from obsrt.base.thread_state import stack
from obsrt.record import sites
from obsrt.record.keys import RecompileKey, Site
from obsrt.record.ledger import Ledger

_MAX_GUARD = 200


class Recompiles(threading.local):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._due: RecompileKey | None = None

    def watch(self, patches: Patches, convert_frame: Any) -> None:
        exceeds_limit = convert_frame.exceeds_recompile_limit

        @functools.wraps(exceeds_limit)
        def checked(*args: Any, **kwargs: Any) -> Any:
            answer = exceeds_limit(*args, **kwargs)
            self._note(sys._getframe(1), answer)
            return answer

        patches.set(convert_frame, "exceeds_recompile_limit", checked)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Around any compilation."""
        due, self._due, started = self._due, None, perf_counter()
        try:
            yield
        finally:
            if due:
                self._ledger.recompiles.row(due).count(0, perf_counter() - started)

    @harmless
    def _note(self, compiler: FrameType, answer: tuple[bool, str]) -> None:
        self._due, known = None, compiler.f_locals
        if not (reason := known.get("recompile_reason")):
            return
        entries = [x for x in stack(compiler) if x.f_code.co_name == "compile_wrapper"]
        code = known["code"]
        name = re.sub(r"torch_dynamo_resume_in_|_at_\d+", "", code.co_name)
        key = RecompileKey(
            sites.site_from(entries[-1] if entries else compiler),
            Site(code.co_filename, code.co_firstlineno, name),
            re.sub(r"^\d+/\d+: |\s+# .*", "", reason.splitlines()[0])[:_MAX_GUARD],
            gave_up=answer[0],
        )
        if key.gave_up:
            self._ledger.recompiles.row(key).count()
        else:
            self._due = key
