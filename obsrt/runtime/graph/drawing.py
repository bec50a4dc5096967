"""A placed graph as Graphviz source: a colour for each device, and bytes where edges cross."""

import os
import subprocess
from collections.abc import Iterator, Mapping

from torch import fx

from obsrt.base.errors import GraphError
from obsrt.base.faults import pass_on
from obsrt.base.text import printable, size
from obsrt.io import files, filesystems
from obsrt.runtime.eager.devices import Device
from obsrt.runtime.graph import nodes

_CPU_COLOUR = "#e4e4e4"
_GPU_COLOURS = ("#9ecae9", "#ffc983", "#a6dba0", "#e7b4e0", "#f4ee9b", "#b8b4ea", "#f5b0a8")
_SOURCE_FORMATS = ("dot", "gv")


def draw(graph: fx.Graph, placed: Mapping[fx.Node, Device], path: filesystems.Path | None) -> str:
    source = "\n".join(["digraph {", *(f"  {line}" for line in _lines(graph, placed)), "}\n"])
    if path is not None:
        form = os.path.splitext(path)[1][1:].lower()
        try:
            content = source.encode() if form in _SOURCE_FORMATS else _render(source, form)
            filesystems.write(path, content)
        except OSError as error:
            pass_on(error)
            raise GraphError(f"cannot draw {os.fspath(path)}: {files.reason(error)}.") from None
    return source


def _render(source: str, form: str) -> bytes:
    if form not in ("svg", "png", "pdf"):
        raise OSError(None, "its name must end in .dot, .svg, .png or .pdf")
    try:
        command = ["dot", f"-T{form}"]
        return subprocess.run(
            command, input=source.encode(), capture_output=True, check=True
        ).stdout
    except FileNotFoundError:
        raise OSError(None, "install Graphviz, or name a .dot file") from None
    except subprocess.CalledProcessError as error:
        raise OSError(None, f"Graphviz said {error.stderr[:200]!r}") from None


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def _colour(device: Device) -> str:
    index = device.parsed.index or 0
    return _CPU_COLOUR if device.type == "CPU" else _GPU_COLOURS[index % len(_GPU_COLOURS)]


def _lines(graph: fx.Graph, placed: Mapping[fx.Node, Device]) -> Iterator[str]:
    yield 'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]'
    yield "edge [fontname=Helvetica, fontsize=11]"
    for node in graph.nodes:
        if node.op == "output":
            continue
        kind = {"placeholder": "input", "get_attr": "constant"}.get(node.op)
        kind = kind or getattr(node.target, "__name__", "").partition(".")[0]
        device = placed.get(node)
        where = [f"{device.type}:{device.parsed.index}"] if device else []
        label = _quoted(nodes.name_of(node), " on ".join([kind.replace("cross", "copy"), *where]))
        colour = _colour(device) if device else "white"
        yield f'n_{node.name} [label={label}, fillcolor="{colour}"]'
        for source in node.all_input_nodes:
            style = ""
            if kind in ("cross", "_to_copy") and placed.get(source) is not device:
                amount = _quoted(f" {size(nodes.bytes_of(source))}")
                style = f' [label={amount}, color="#c0392b", fontcolor="#c0392b", penwidth=2]'
            yield f"n_{source.name} -> n_{node.name}{style}"
