"""Serve one task of a cluster, until its context leaves."""

import argparse

from obsrt.base.settings import CLUSTER_ADDRESS
from obsrt.cli.options import add_settings, settings_from


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It serves only those who hold its secret. Its endpoint takes any free port."
    parser.add_argument("--task", type=int, required=True, metavar="N", help="Its number, from 0.")
    parser.add_argument("--job", default="worker", metavar="NAME", help="Its job (worker).")
    parser.add_argument(
        "--cluster",
        default=CLUSTER_ADDRESS,
        metavar="HOST:PORT",
        help=f"Where the context opens the cluster ({CLUSTER_ADDRESS}).",
    )
    parser.add_argument(
        "--wait", type=float, default=300, metavar="SECONDS", help="For the context (300)."
    )
    add_settings(parser)


def main(args: argparse.Namespace) -> int:
    from obsrt.api.session import Session

    with Session(settings_from(args, port=0)):
        from obsrt.runtime.remote.worker import serve

        return serve(args.cluster, args.job, args.task, args.wait)
