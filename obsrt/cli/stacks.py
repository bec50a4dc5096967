"""Print the Python stack of every rank and worker of a running job, with their last ops."""

import argparse
import json

from obsrt.base.errors import ObsrtError
from obsrt.base.text import printable
from obsrt.cli import asking

configure = asking.configure


def main(args: argparse.Namespace) -> int:
    from obsrt.hub.serve.stack_taking import STACKS_PATH

    answer = asking.post(args, STACKS_PATH, {}, "stacks")
    try:
        lines = [printable(line) for line in json.loads(answer)["lines"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ObsrtError(f"{args.url} did not answer with stacks. Is it obsrt's?") from None
    print("\n".join(lines))
    return 0
