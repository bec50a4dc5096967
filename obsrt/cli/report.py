"""Show the file that `obsrt run --report` wrote, as text or as a web page."""

import argparse
import os

from obsrt import files
from obsrt.errors import ObsrtError
from obsrt.report import document
from obsrt.report.page import page
from obsrt.report.summary import summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.json")
    parser.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="OUT",
        help="Write a self-contained page to OUT, or else to FILE.html.",
    )


def main(args: argparse.Namespace) -> int:
    report = document.load(args.file)
    if args.html is None:
        print(summary(report, findings=None, rows=15))
        return 0
    target = args.html or f"{os.path.splitext(args.file)[0]}.html"
    if os.path.realpath(target) == os.path.realpath(args.file):
        raise ObsrtError(f"the page would replace the report {args.file}. Name another file.")
    try:
        files.write_atomically(target, page(report).encode())
    except OSError as error:
        raise ObsrtError(f"cannot write {target}: {files.reason(error)}.") from None
    if not args.html:
        print(target)
    return 0
