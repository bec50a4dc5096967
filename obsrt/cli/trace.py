"""Write a running job's next few steps to a file that Perfetto opens."""

import argparse
import os

from obsrt.base.errors import ObsrtError
from obsrt.base.messages import say
from obsrt.base.text import printable, scheme_of, size
from obsrt.cli import asking
from obsrt.io import files

_WRITING_SECONDS = 120  # for the hub to lay out the largest trace, on a busy host
_HEADING_BYTES = 2**20


def configure(parser: argparse.ArgumentParser) -> None:
    asking.configure(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="The file to write.")
    parser.add_argument(
        "--steps",
        type=int,
        default=3,
        metavar="N",
        help="How many steps, or seconds of a program that has none (%(default)s).",
    )
    parser.add_argument(
        "--timeout",
        type=int,
        default=120,
        metavar="SECONDS",
        help="After this long, write what has been traced (%(default)s).",
    )


def main(args: argparse.Namespace) -> int:
    from obsrt.views.trace import about_of

    if not scheme_of(args.output):
        files.check_writable("the trace", os.path.abspath(args.output))
    content = _ask(args)
    try:
        about = about_of(content)
        lines = [
            "{name}: {steps} steps, {events:,} events".format_map(each)
            for each in about["processes"]
        ] + [str(note) for note in about["notes"]]
    except (ValueError, KeyError, TypeError):
        raise ObsrtError(f"{args.url} did not answer with a trace. Is it obsrt's?") from None
    try:
        files.write_atomically(args.output, content)
    except OSError as error:
        raise ObsrtError(f"cannot write {args.output}: {files.reason(error)}.") from None
    for line in lines:
        say(printable(line))
    say(f"wrote {args.output} ({size(len(content))}). Open it at https://ui.perfetto.dev")
    return 0


def _ask(args: argparse.Namespace) -> bytes:
    from obsrt.hub.serve.tracing import MAX_EVENT_BYTES, MAX_SECONDS, MAX_STEPS, TRACE_PATH

    for name, most in (("steps", MAX_STEPS), ("timeout", MAX_SECONDS)):
        if not 1 <= getattr(args, name) <= most:
            raise ObsrtError(f"--{name} must be from 1 to {most}.")
    return asking.post(
        args,
        TRACE_PATH,
        {"steps": args.steps, "timeout": args.timeout},
        "trace",
        seconds=args.timeout + _WRITING_SECONDS,
        max_bytes=MAX_EVENT_BYTES + _HEADING_BYTES,
    )
