"""`obsrt.function`: a callable that is captured, optimized and placed once for each signature."""

from __future__ import annotations

import functools
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_flatten, tree_unflatten

from obsrt.agent.devices.device_name import DeviceName
from obsrt.base.errors import GraphError
from obsrt.base.messages import say
from obsrt.base.text import printable
from obsrt.record import sites
from obsrt.record.keys import FunctionKey
from obsrt.record.running import current_ledger
from obsrt.runtime.capture.guards import StaleError
from obsrt.runtime.capture.members import PLAIN_VALUES
from obsrt.runtime.capture.traces import Inputs, Trace, facts
from obsrt.runtime.capture.tracing import capture, is_capturing, tensors_in
from obsrt.runtime.eager import state
from obsrt.runtime.eager.context import Context
from obsrt.runtime.eager.handle import Handle, PackedHandle
from obsrt.runtime.graph.plan import Plan

MAX_SIGNATURES = 128
MAX_STATES = 8
"""Captures that are kept for one signature, each for another state of what it reads."""
RETRACES, IN_CALLS = 5, 10
"""So many traces within so many calls bring the warning."""


class Signature(NamedTuple):
    arguments: tuple[Any, ...]
    structure: Any
    modes: tuple[Any, ...]
    context: Context
    device: DeviceName


class Function:
    """`obsrt.function` makes one."""

    def __init__(
        self,
        callable: Callable[..., Any],
        name: str | None = None,
        jit_compile: bool | None = None,
        context: Context | None = None,
        outputs: int | None = None,
    ) -> None:
        functools.update_wrapper(self, callable, updated=())
        self.name: str = name or getattr(callable, "__name__", type(callable).__name__)
        self.outputs = outputs
        self._callable, self.jit_compile, self._context = callable, jit_compile, context
        self._traces: dict[Signature, list[Trace]] = {}
        self._lock = threading.RLock()
        self._calls = 0
        self._recent: deque[tuple[int, Signature]] = deque(maxlen=RETRACES)
        self._warned = False
        self.is_queueable = True
        """False once a capture has had an effect that the program sees without a handle."""

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self._callable(*args, **kwargs)
        trace, tensors = self.prepare(args, kwargs)
        return trace.run(tensors)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The placed graph for these arguments. Nothing runs."""
        return self.prepare(args, kwargs)[0].plan

    def prepare(
        self, args: Any, kwargs: Any, context: Context | None = None, device: object = None
    ) -> tuple[Trace, Inputs]:
        scoped, _ = state.thread.scopes.innermost((None, None))
        context = context or self._context or scoped or default_context()
        arguments = (tuple(args), dict(kwargs))
        leaves, structure = tree_flatten(arguments)
        if any(isinstance(each, Handle) for each in leaves):
            leaves = [_unwrapped(each) for each in leaves]
            arguments = tree_unflatten(leaves, structure)
        signature = Signature(
            tuple(map(_describe, leaves)),
            structure,
            ambient_modes(),
            context,
            context.scope if device is None else DeviceName.parse(device),
        )
        tensors = [each for leaf in leaves for each in tensors_in(leaf)]
        roots = [self._callable, tensors, arguments]
        ledger, key = current_ledger(), FunctionKey(self.name)
        with self._lock:
            self._calls += 1
            traces = self._traces.pop(signature, [])
            self._traces[signature] = traces  # the most recent is last
            if len(self._traces) > MAX_SIGNATURES:
                del self._traces[next(iter(self._traces))]
            stale: list[str] = []
            for index, trace in enumerate(traces):
                try:
                    inputs = trace.bind(roots)
                except StaleError as error:
                    stale.append(str(error))
                    continue
                traces.insert(0, traces.pop(index))
                ledger.cache_hits.row(key).count()
                return trace, inputs

            started = time.perf_counter()
            trace, inputs = self._trace(arguments, signature)
            ledger.traces.row(key).count(0, time.perf_counter() - started)
            try:
                trace.bind(roots)
                traces[:] = [trace, *traces][:MAX_STATES]
                self._note_trace(signature, stale[0] if stale else "")
            except StaleError as error:  # the capture itself has changed what it read
                self._note_trace(signature, str(error))
            writes_captured = any(each >= len(tensors) for each in trace.written)
            self.is_queueable &= trace.is_queueable and not writes_captured
        return trace, inputs

    def _trace(self, arguments: Any, signature: Signature) -> tuple[Trace, Inputs]:
        try:
            captured, values = capture(self._callable, arguments, signature.context)
        except GuardOnDataDependentSymNode as error:
            raise GraphError(
                f"{self.name} cannot be captured, since what it does next depends on a tensor's "
                "values. Use torch.where, or move that test out of the function."
            ) from error
        level = signature.context.jit_level
        if self.jit_compile is not None:
            level = "off" if not self.jit_compile else "on" if level == "off" else level
        trace = Trace(captured, values, signature.context, signature.device, self.name, level)
        return trace, trace.inputs(values)

    def _note_trace(self, signature: Signature, stale: str) -> None:
        self._recent.append((self._calls, signature))
        if self._warned or len(self._recent) < RETRACES:
            return
        if self._calls - self._recent[0][0] < IN_CALLS:
            self._warned = True
            where = "\n  ".join(sites.describe(sites.current_site()))
            change = printable(stale or _difference(self._recent[-2][1], signature))
            say(
                f"warning: {printable(self.name)} was captured {RETRACES} times in its last "
                f"{IN_CALLS} calls. This time {change}.\n  {where}\n"
                "  Fix: pad inputs to a few shapes, and keep numbers that change in tensors."
            )


def function(
    callable: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    jit_compile: bool | None = None,
    context: Context | None = None,
    outputs: int | None = None,
) -> Any:
    """Also a decorator, with or without options. docs/functions.md describes them."""

    def wrap(callable: Callable[..., Any]) -> Function:
        return Function(callable, name, jit_compile, context, outputs)

    return wrap if callable is None else wrap(callable)


@functools.cache
def _context_for(gpus: int) -> Context:
    return Context()


def default_context() -> Context:
    return _context_for(torch.cuda.device_count())  # simulated GPUs may be added later


def ambient_modes() -> tuple[Any, ...]:
    casts = torch._C._is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    defaults = torch.get_default_dtype(), torch.get_default_device(), gpu
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, defaults


def _unwrapped(leaf: Any) -> Any:
    return (
        leaf.tensor() if isinstance(leaf, Handle) and not isinstance(leaf, PackedHandle) else leaf
    )


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return facts(leaf)
    if isinstance(leaf, PackedHandle):
        return tuple(map(_describe, tensors_in(leaf)))
    if isinstance(leaf, PLAIN_VALUES):
        return repr(leaf)  # since 1 == 1.0 == True, and NaN equals nothing
    try:
        hash(leaf)
    except TypeError:
        raise GraphError(
            f"a function cannot take a {type(leaf).__name__}, which could change unseen. Pass "
            "tensors, plain values, or objects that can be hashed."
        ) from None
    kind: Any = type(leaf)
    is_itself = kind.__eq__ is object.__eq__ and kind.__weakrefoffset__
    return weakref.ref(leaf) if is_itself else (leaf,)


def _difference(old: Signature, new: Signature) -> str:
    def text(described: Any) -> str:
        if isinstance(described, tuple) and isinstance(described[0], torch.dtype):
            return f"{described[0]} of shape {list(described[1] or ())} on {described[2]}"
        return f"{described!s:.80}"

    for index, (was, now) in enumerate(zip(old.arguments, new.arguments, strict=False)):
        if was != now:
            return f"argument {index} is {text(now)}, and it was {text(was)}"
    changed = [name for name in Signature._fields if getattr(old, name) != getattr(new, name)]
    return f"the {changed[0].replace('_', ' ')} changed" if changed else "what it reads changed"
