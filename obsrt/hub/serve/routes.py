"""The routes of the live page."""

from collections.abc import Callable

from obsrt.analysis.report import analyse
from obsrt.hub.serve.endpoint import Route
from obsrt.record.recording import Recording
from obsrt.views.modelling import model_of
from obsrt.views.page import document

DATA_PATH = "/live.json"
LAST_PATH = "/last.json"
"""Answers when the job ends, as DATA_PATH would; or with null, to be asked again."""


def routes(
    recording: Callable[[], Recording], wait_for_end: Callable[[], bool]
) -> dict[str, Route]:
    def fixed(kind: str, text: Callable[[], str]) -> Route:
        return Route(f"text/{kind}; charset=utf-8", lambda is_trusted: text().encode())

    def data(is_trusted: Callable[[], bool]) -> bytes:
        now, sees_all = recording(), is_trusted()
        report = analyse(now if sees_all else now.without_text())
        return document.reading(model_of(report, is_live=True, with_stacks=sees_all))

    def last(is_trusted: Callable[[], bool]) -> bytes:
        return data(is_trusted) if wait_for_end() else b"null"

    return {
        "/": fixed("html", document.live_page),
        "/page.css": fixed("css", document.style),
        "/page.js": fixed("javascript", document.script),
        DATA_PATH: Route("application/json", data),
        LAST_PATH: Route("application/json", last),
    }
