"""The routes of the live page."""

import json
from collections.abc import Callable
from pathlib import Path

from obsrt.hub.serve.endpoint import Route
from obsrt.record.snapshot import Snapshot
from obsrt.views.live.job import Job
from obsrt.views.live.view import view

VIEWS = Path(__file__).parents[2] / "views"
DATA_PATH = "/live.json"
LAST_PATH = "/last.json"
"""Answers when the job ends, as DATA_PATH would; or with null, to be asked again."""

_SCRIPTS = ("page", "breakdown", "charts", "plot", "tables", "format")


def routes(
    snapshot: Callable[[], Snapshot], job: Callable[[], Job], wait_for_end: Callable[[], bool]
) -> dict[str, Route]:
    def asset(name: str, kind: str, folder: str = "live/assets") -> Route:
        path = VIEWS / folder / name
        return Route(f"text/{kind}; charset=utf-8", lambda is_trusted: path.read_bytes())

    def data(is_trusted: Callable[[], bool]) -> bytes:
        known = job()  # first, so that the figures of an ended job are its last
        return json.dumps(view(snapshot(), known, with_source=is_trusted())).encode()

    def last(is_trusted: Callable[[], bool]) -> bytes:
        return data(is_trusted) if wait_for_end() else b"null"

    return {
        "/": asset("index.html", "html"),
        "/page.css": asset("page.css", "css"),
        "/uplot.css": asset("uplot/uPlot.min.css", "css"),
        "/uplot.js": asset("uplot/uPlot.iife.min.js", "javascript"),
        "/flame.css": asset("flame.css", "css", "flame"),
        "/flame.js": asset("flame.js", "javascript", "flame"),
        **{f"/{name}.js": asset(f"{name}.js", "javascript") for name in _SCRIPTS},
        DATA_PATH: Route("application/json", data),
        LAST_PATH: Route("application/json", last),
    }
