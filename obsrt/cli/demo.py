"""Train a small model with a planted placement mistake, until stopped."""

import argparse

from obsrt.api.launch import launch
from obsrt.cli.options import add_settings, settings_from
from obsrt.record.sites import DEMO_PROGRAM


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Unless told otherwise, the demo uses --policy warn --simulate-gpus 1."
    parser.add_argument("--steps", type=int, metavar="N", help="Stop after this many steps.")
    add_settings(parser)


def main(args: argparse.Namespace) -> int:
    steps = [] if args.steps is None else [str(args.steps)]
    launch(settings_from(args, policy="warn", simulate_gpus=1), [DEMO_PROGRAM, *steps])
