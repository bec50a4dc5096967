"""Starts the hub's process, such that the program never has it for a child to wait for."""

import contextlib
import ctypes
import json
import os
import select
import shlex
import signal
import subprocess
import sys
from typing import Any

from obsrt.base.faults import ignoring

_MAIN = (
    "import json; given = json.loads(sys.argv[1]); sys.path += given['path']; "
    "from obsrt.hub.server import main; main(given)"
)
_AS_ORPHAN = "import os, sys; os.fork() and os._exit(0); " + _MAIN
_UNDER_KEEPER = (
    "import os, sys; os.setsid(); *kept, ready = map(int, sys.argv[2:]); os.write(ready, b'.'); "
    "[os.closerange(a + 1, b) for a, b in zip([2, *kept], [*kept, os.sysconf('SC_OPEN_MAX')])]; "
) + _MAIN

_PATIENCE_SECONDS = 10
_PR_GET_CHILD_SUBREAPER, _CLONE_FILES, _WAIT_FOR_CLONES = 37, 0x400, -(2**31)
_libc = ctypes.PyDLL(None, use_errno=True)
_keepers: list[int] = []


def spawn_hub(given: Any, keeps_stdout: bool) -> None:
    """The hub inherits `given["sockets"]`, and is out of reach of Ctrl-C."""
    if _adopts_orphans() and os.path.exists("/bin/sh"):
        _spawn_under_keeper(given, keeps_stdout)
    elif subprocess.call(
        [sys.executable, "-I", "-S", "-c", _AS_ORPHAN, json.dumps(given)],
        stdin=subprocess.DEVNULL,
        stdout=None if keeps_stdout else subprocess.DEVNULL,
        pass_fds=given["sockets"],
        start_new_session=True,
    ):
        raise OSError("it ended at once")


def _adopts_orphans() -> bool:
    is_subreaper = ctypes.c_int()
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    return os.getpid() == 1 or bool(is_subreaper.value)


def _spawn_under_keeper(given: Any, keeps_stdout: bool) -> None:
    """An orphan would come back to this process. But `wait` passes over a child that was cloned
    with no exit signal, until it calls `exec`. So such a child runs libc's `system`, and stays.
    """
    for keeper in _keepers:
        with ignoring(ChildProcessError):
            os.waitpid(keeper, os.WNOHANG | _WAIT_FOR_CLONES)
    with contextlib.ExitStack() as cleanup:
        started, ready = os.pipe()
        cleanup.callback(os.close, started)
        cleanup.callback(os.close, ready)
        inherited = [*sorted(given["sockets"]), ready]
        for each in inherited:
            os.set_inheritable(each, True)
        words = [sys.executable, "-I", "-S", "-c", _UNDER_KEEPER, json.dumps(given), *inherited]
        command = f"exec {shlex.join(map(str, words))} </dev/null"
        command += "" if keeps_stdout else " >/dev/null"
        stack = ctypes.create_string_buffer(2**18)
        top = ctypes.c_void_p(ctypes.addressof(stack) + len(stack) - 64)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # It shares the table of descriptors, so that it holds open none that the program closes.
        keeper = _libc.clone(_libc.system, top, _CLONE_FILES, os.fsencode(command))
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        if keeper < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _keepers.append(keeper)
        poll = select.poll()
        poll.register(started, select.POLLIN)
        if not poll.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError("it did not start")
