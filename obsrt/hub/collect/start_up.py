"""Notes each process's ops once its first step has ended, so that set-up can be shown apart."""

from obsrt.hub.collect.processes import start_of
from obsrt.record.arena import Arena
from obsrt.record.rows import Reader, Rows, add_to

_KEPT = ("ops", "op_errors", "steps_ended")


class _Starting:
    def __init__(self, descriptor: int) -> None:
        self._arena, self._round = Arena(descriptor), 0
        self._reader = Reader(self._arena)

    def rows_if_stepped(self) -> Rows | None:
        before, self._round = self._round, self._arena.round
        if before == self._round:  # each step begins a round
            return None
        rows = self._reader.rows()
        return rows if ("steps_ended", ()) in rows else None


class StartUp:
    def __init__(self) -> None:
        self.rows = Rows()  # replaced whole, since other threads read it
        self._starting: dict[int, _Starting] = {}

    def watch(self, pid: int, descriptor: int) -> None:
        self._starting[pid] = _Starting(descriptor)

    def look(self) -> None:
        for pid, process in self._starting.copy().items():
            if rows := process.rows_if_stepped():
                kept = (each for each in rows.items() if each[0][0] in _KEPT)
                self.rows = add_to(dict(self.rows), kept)
                self._starting.pop(pid, None)

    def forget_the_dead(self) -> None:
        """On any thread."""
        for pid in list(self._starting):
            if not start_of(pid):
                self._starting.pop(pid, None)
