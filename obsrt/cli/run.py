"""Run a Python program under obsrt."""

import argparse

from obsrt.api.launch import launch
from obsrt.base.errors import ConfigError
from obsrt.cli.options import add_settings, settings_from


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "obsrt run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS...]"
    add_settings(parser)
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="Run a module, as python -m does."
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        help="A script, or a command such as torchrun, and its arguments.",
    )


def main(args: argparse.Namespace) -> int:
    if args.module:
        program = ["-m", *args.module, *args.script]  # argparse ends the first list at a `--`
    else:
        program = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not program:
        raise ConfigError("name a program: obsrt run train.py, or obsrt run -m package.module")
    launch(settings_from(args), program)
