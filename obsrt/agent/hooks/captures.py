"""Notices the capture of a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from obsrt.base.patches import Patches


def watch_captures(patches: Patches, note: Callable[[int], None]) -> None:
    """While any thread captures a graph, even asking about an event would break it."""
    graph: Any = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        note(+1)
        try:
            begin(*args, **kwargs)
        except BaseException:
            note(-1)
            raise

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        finally:
            note(-1)

    patches.set(graph, "capture_begin", capture_begin)
    patches.set(graph, "capture_end", capture_end)
