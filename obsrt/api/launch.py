"""Runs a program by becoming it, with obsrt started from `sitecustomize`.

Nothing is emulated: `sys.argv`, `__main__`, tracebacks, signals and the exit code are its own.
"""

import dataclasses
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
from typing import NoReturn

from obsrt.api import supervisor
from obsrt.base.errors import ObsrtError
from obsrt.base.faults import pass_on
from obsrt.base.messages import pin_stream, say
from obsrt.base.settings import Settings
from obsrt.hub.link.address import Role, dies_with_job, job_address

_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")


def launch(settings: Settings, words: list[str]) -> NoReturn:
    """`words` are a command, or else arguments for this Python."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ObsrtError(
            "cannot run a program under python -I, -E or -S, which turn off the hook that starts "
            "obsrt. Drop the option, or call obsrt.start() in the program."
        )
    command, hub = _command_named(words[0]), job_address(settings)
    role = Role(hub, launcher=os.getppid(), dies_with_job=dies_with_job())
    if supervisor.is_needed():
        supervisor.supervise(hub)
    else:
        role = role._replace(ends_job=role.dies_with_job)
    handover = {"settings": dataclasses.asdict(settings), "role": role, "is_command": bool(command)}
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([_BOOTSTRAP, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "_OBSRT_HANDOVER": f"{_BOOTSTRAP}:{json.dumps(handover)}",
        "_OBSRT_FIRST": f"{os.getpid()} {'with children' if settings.children else 'alone'}",
    }
    if command is None:
        os.execve(sys.executable, [sys.executable, *_interpreter_options(), *words], environment)

    from obsrt.api.session import Session

    # It may not be Python, so the job starts here. The hub knows it by its pid, which stays.
    sys.argv = words  # which name the job
    session = Session(settings, role=role)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(command, words, environment)
    except OSError as error:
        session.stop()
        raise ObsrtError(f"cannot run {command}: {error.strerror}.") from None


def _command_named(name: str) -> str | None:
    """The executable that `name` stands for, unless it is for this Python to run or to refuse."""
    if not os.path.isfile(name):
        is_for_python = name.startswith("-") or os.path.exists(os.path.join(name, "__main__.py"))
        return None if is_for_python else shutil.which(name)
    if name.endswith(".py") or not os.access(name, os.X_OK | os.R_OK):
        return None
    with open(name, "rb") as file:
        return name if re.match(rb"\x7fELF|#!(?!.*python)", file.readline(256)) else None


def _interpreter_options() -> list[str]:
    """The `-u` of `python -u -m obsrt run ...`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].endswith("m") and options[-1][1:].isalpha():
        options[-1] = options[-1].removesuffix("m")  # -m, or -um
    return [option for option in options if option != "-"]


def start_watching(handover: str) -> None:
    """In the program, before its first line."""
    # Python would print an exception from `sitecustomize` and then run the program unwatched.
    try:
        _start(handover, is_child=False)
    except ObsrtError as error:
        say(f"error: {error}")
        os._exit(2)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        say(f"the program runs unwatched: {error!r}")


def follow(handover: str, is_outermost: bool) -> None:
    """In a child that the program spawned, once it has imported torch.

    It is outermost if no Python is above it, as under a shell script.
    """
    from obsrt.record.running import current_session

    try:
        if current_session() is None:
            _start(handover, is_child=True, is_outermost=is_outermost)
    except Exception as error:
        pass_on(error)
        say(f"process {os.getpid()} runs unwatched: {error}")


def _start(handover: str, is_child: bool, is_outermost: bool = False) -> None:
    from obsrt.api.session import Session

    given = json.loads(handover.partition(":")[2])
    if given["is_command"] and importlib.util.find_spec("torch") is None:
        return  # a launcher in an environment of its own
    pin_stream()
    role = Role(*given["role"])
    role = role._replace(is_child=is_child, ends_job=role.ends_job and is_outermost)
    Session(Settings.from_json(given["settings"]), role=role)
