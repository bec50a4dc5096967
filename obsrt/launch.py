"""Runs a program by becoming `python PROGRAM`, with obsrt started from `sitecustomize`.

Nothing is emulated: `sys.argv`, `__main__`, tracebacks, signals and the exit code are Python's.
"""

import dataclasses
import json
import os
import sys
from typing import NoReturn

from obsrt.errors import ObsrtError
from obsrt.hub.address import Role, job_address
from obsrt.messages import pin_stream, say
from obsrt.settings import Settings

_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")


def launch(settings: Settings, python_arguments: list[str]) -> NoReturn:
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ObsrtError(
            "cannot run a program under python -I, -E or -S, which turn off the hook that starts "
            "obsrt. Drop the option, or call obsrt.start() in the program."
        )
    handover = {"settings": dataclasses.asdict(settings), "hub": job_address(settings)}
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([_BOOTSTRAP, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "_OBSRT_HANDOVER": json.dumps(handover),
        "_OBSRT_FIRST": "with children" if settings.children else "alone",
    }
    command = [sys.executable, *_interpreter_options(), *python_arguments]
    os.execve(sys.executable, command, environment)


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


def follow(handover: str) -> None:
    """In a child that the program spawned, once it has imported torch."""
    from obsrt.session import current_session

    try:
        if current_session() is None:
            _start(handover, is_child=True)
    except Exception as error:
        say(f"process {os.getpid()} runs unwatched: {error}")


def _start(handover: str, is_child: bool) -> None:
    from obsrt.session import Session

    given = json.loads(handover)
    pin_stream()
    Session(Settings.from_json(given["settings"]), role=Role(given["hub"], is_child))
