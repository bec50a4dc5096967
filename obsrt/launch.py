"""Runs a program by becoming `python PROGRAM`, with obsrt started from `sitecustomize`.

Nothing is emulated: `sys.argv`, `__main__`, tracebacks, signals and the exit code are Python's.
"""

import dataclasses
import json
import os
import sys
from typing import Any, NoReturn

from obsrt.errors import ObsrtError
from obsrt.messages import pin_stream, say
from obsrt.session import Session
from obsrt.settings import Settings

_BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")


def launch(settings: Settings, python_arguments: list[str]) -> NoReturn:
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ObsrtError(
            "cannot run a program under python -I, -E or -S, which turn off the hook that starts "
            "obsrt. Drop the option, or call obsrt.start() in the program."
        )
    pythonpath = os.environ.get("PYTHONPATH")
    handover = {"settings": dataclasses.asdict(settings), "pythonpath": pythonpath}
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [_BOOTSTRAP, pythonpath])),
        "_OBSRT_HANDOVER": json.dumps(handover),
    }
    command = [sys.executable, *_interpreter_options(), *python_arguments]
    os.execve(sys.executable, command, environment)


def _interpreter_options() -> list[str]:
    """The `-u` of `python -u -m obsrt run ...`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].endswith("m") and options[-1][1:].isalpha():
        options[-1] = options[-1].removesuffix("m")  # -m, or -um
    return [option for option in options if option != "-"]


def start_watching(handed_over: dict[str, Any]) -> None:
    values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in handed_over.items()}
    pin_stream()
    # Python would print an exception from `sitecustomize` and then run the program unwatched.
    try:
        Session(Settings(**values))
    except ObsrtError as error:
        say(f"error: {error}")
        os._exit(2)
    except KeyboardInterrupt:
        os._exit(130)
