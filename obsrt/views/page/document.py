"""The whole page, and its script and style."""

import json
from collections.abc import Sequence
from importlib import resources

import msgspec

from obsrt.views.model import Model
from obsrt.views.page.content import box, content, tag

_SCRIPTS = "uplot/uPlot.iife.min.js flame/flame.js common.js plot.js charts.js refresh.js page.js"
_STYLES = "uplot/uPlot.min.css flame/flame.css content.css page.css"


def asset(names: str) -> str:
    folder = resources.files(__package__) / "assets"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names.split())


def script() -> str:
    return asset(_SCRIPTS)


def style() -> str:
    return asset(_STYLES)


def _document(title: str, head: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'{tag("title", title)}<link rel="icon" href="data:,">{head}</head>'
        f"<body>{body}</body></html>\n"
    )


def live_page() -> str:
    header = box(
        "header",
        tag("h1", "obsrt"),
        tag("p", "Connecting", role="status"),
        tag("button", "Pause", type="button", aria_pressed="false"),
        tag("a", "Metrics", href="metrics"),
    )
    without = tag("noscript", "This page needs JavaScript. obsrt top shows the same in a terminal.")
    head = '<link rel="stylesheet" href="page.css"><script src="page.js" defer></script>'
    return _document("obsrt", head, header + box("main", class_="content") + without)


def reading(model: Model) -> bytes:
    """What the live page and `obsrt top` poll for."""
    return json.dumps({"model": msgspec.to_builtins(model), "html": content(model)}).encode()


def frozen_page(models: Sequence[Model]) -> str:
    """One after another, in a file that fetches nothing."""
    parts = []
    for model in models:
        drawn = {name: getattr(model, name) for name in ("charts", "flame")}
        data = json.dumps(msgspec.to_builtins(drawn))
        parts += [
            box("header", tag("h1", model.program)),
            box("main", content(model), class_="content", data_frozen=data),
        ]
    title = f"{models[0].program} - obsrt"
    return _document(title, box("style", style()), "".join(parts) + box("script", script()))
