"""Show a running program's steps, ops, copies and lines at fault in the terminal."""

import argparse
import contextlib
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from obsrt.base.errors import ObsrtError
from obsrt.cli import asking

_REFRESH_SECONDS = 1
_PIPED_ROWS, _PIPED_WIDTH = 20, 100
_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_OWN_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h", "\x1b[?1049l"


def configure(parser: argparse.ArgumentParser) -> None:
    asking.configure(parser)
    parser.add_argument(
        "--once", action="store_true", help="Print once and exit, as when output is piped."
    )


def main(args: argparse.Namespace) -> int:
    import msgspec

    from obsrt.base.client import base_url, request_json
    from obsrt.hub.serve.access import read_token
    from obsrt.hub.serve.routes import DATA_PATH, LAST_PATH
    from obsrt.views.model import Model
    from obsrt.views.terminal import screen

    url = base_url(args.url).removesuffix("/metrics")
    token = args.token_file and read_token(args.token_file)
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    def read(path: str = DATA_PATH) -> Any:
        try:
            data = request_json(url + path, headers=headers)
            return (
                None
                if data is None and path == LAST_PATH
                else msgspec.convert(data["model"], Model)
            )
        except (ValueError, LookupError, TypeError):
            raise ObsrtError(f"{url} is not the endpoint of this version of obsrt.") from None

    now, before = read(), None
    read_next = _pace(read, lambda: read(LAST_PATH))
    if args.once or not sys.stdout.isatty():
        if now.state != "ended":
            now, before = read_next(), now.pulse  # a rate takes two readings
        print("\n".join(screen(now, before, _PIPED_ROWS, _PIPED_WIDTH)))
        return 0
    print(_OWN_SCREEN, end="")
    try:
        while True:
            width, height = shutil.get_terminal_size()
            for rows in range(height, 0, -1):  # the most for each table at which all of them fit
                if len(lines := screen(now, before, rows, width - 1)) <= height:
                    break
            if now.state == "ended":
                break
            text = f"{_ERASE_LINE}\n".join(line[: width - 1] for line in lines[:height])
            print(_HOME + text + _ERASE_BELOW, end="", flush=True)
            now, before = read_next(), now.pulse
    except KeyboardInterrupt:
        return 0
    finally:
        print(_LEAVE_SCREEN, end="", flush=True)
    print("\n".join(lines))
    return 0


def _pace(read: Callable[[], Any], read_last: Callable[[], Any]) -> Callable[[], Any]:
    """Returns what gives the next reading: the one a second later, or the job's last."""
    last: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def await_end() -> None:
        with contextlib.suppress(ObsrtError):  # which `read` meets too
            while True:
                asked = time.monotonic()
                if figures := read_last():
                    return last.put(figures)
                time.sleep(max(0, asked + _REFRESH_SECONDS - time.monotonic()))

    def read_next() -> Any:
        with contextlib.suppress(queue.Empty):
            return last.get(timeout=_REFRESH_SECONDS)
        try:
            return read()
        except ObsrtError:
            with contextlib.suppress(queue.Empty):
                return last.get(timeout=_REFRESH_SECONDS)
            raise

    threading.Thread(target=await_end, daemon=True).start()
    return read_next
