"""Captures a callable with `make_fx`, on fake tensors that may be on several devices."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from obsrt.agent.devices.device_name import DeviceName
from obsrt.agent.probe import keys
from obsrt.base.errors import GraphError
from obsrt.runtime.capture import changes
from obsrt.runtime.capture.changes import COMPUTED, Change
from obsrt.runtime.capture.guards import Guards
from obsrt.runtime.capture.members import members
from obsrt.runtime.capture.reads import Reads
from obsrt.runtime.capture.recorder import Recorder
from obsrt.runtime.eager import state
from obsrt.runtime.eager.context import Context
from obsrt.runtime.eager.handle import PackedHandle
from obsrt.runtime.eager.hazards import storage_of
from obsrt.runtime.graph import nodes, shapes

_lock = threading.RLock()  # make_fx keeps its state in globals
_capturing = threading.local()


class Captured(NamedTuple):
    module: fx.GraphModule
    """It takes the arguments' tensors and the closure, and returns the results and the stores."""
    mode: FakeTensorMode
    results: list[Any]  # `...` where the graph computes one
    structure: TreeSpec
    guards: Guards
    closure: list[int]  # places among the guards' values
    changes: list[Change]
    reads_offsets: bool
    once: str
    """Why it holds for one call only, if so."""


def is_capturing() -> bool:
    return bool(getattr(_capturing, "depth", 0))


def tensors_in(leaf: Any) -> list[torch.Tensor]:
    if isinstance(leaf, PackedHandle):
        return [part.tensor() for part in leaf.parts]
    return [leaf] if isinstance(leaf, torch.Tensor) else []


def capture(
    function: Callable[..., Any], arguments: Any, context: Context
) -> tuple[Captured, list[Any]]:
    """`arguments` is `(args, kwargs)`. Also returns the object at each of the guards' places.

    The guards' roots are the function, the arguments' tensors and `arguments`.
    """
    mode, (leaves, structure) = shapes.new_mode(), tree_flatten(arguments)
    tensors = [each for leaf in leaves for each in tensors_in(leaf)]
    reads = Reads()
    recorder = Recorder(mode, context, reads)
    found: list[Any] = []

    def traced(*fakes: torch.Tensor) -> list[Any]:
        scope = state.opened(state.thread.scopes, (context, DeviceName()))
        with scope, _maybe_revert_all_patches():  # or the guards would expect fx's nn.Module
            outputs, *found[:] = _run(function, tensors, given, reads, recorder)
        return outputs  # type: ignore[no-any-return]

    with _lock, keys.unwatched(), shapes.quietly():
        others = [each for each in leaves if not tensors_in(each)]
        with torch._C.DisableTorchFunction():
            known = set(Reads.foreseen([function, *others]).seen)
        fakes = [recorder.take_argument(each) for each in tensors]
        given = tree_unflatten([recorder.stand_in(each, known) for each in leaves], structure)
        _capturing.depth = 1
        try:
            with torch._C._EnableTorchFunction(), mode:  # which Context.execute may have off
                module = make_fx(traced, pre_dispatch=True)(*fakes)
        finally:
            _capturing.depth = 0
        recorder.lift(module, fakes)
    inputs = module.graph.find_nodes(op="placeholder")
    for node, tensor in zip(inputs, [*tensors, *recorder.closure], strict=True):
        node.meta["obsrt.storage"] = storage_of(tensor)
    nodes.pin_moves(module.graph)
    _detach_from_arrays(module, reads)
    captured, actual = Captured(module, mode, *found), dict(_pairs(given, arguments, reads))
    return captured, [actual.get(id(each), each) for each in captured.guards.take_originals()]


def _run(
    function: Callable[..., Any], tensors: Any, given: Any, reads: Reads, recorder: Recorder
) -> tuple[Any, ...]:
    """The graph's outputs, then the fields of `Captured` that follow `mode`."""
    roots, draws = [function, tensors, given], recorder.draws
    with torch._C.DisableTorchFunction():
        reads.reach(roots)
    try:
        with draws.watching(), recorder, reads.watching():
            returned = function(*given[0], **given[1])
        results, structure = tree_flatten(returned)
        results = [recorder.result(each) for each in results]
        recorder.take_strays()
    finally:
        with torch._C.DisableTorchFunction():
            guards, stores = changes.settle(roots, reads, recorder.closure)
    recorder.finish()
    outputs = [each for each in results if isinstance(each, COMPUTED)]
    repeated = [changes.repeatable(each, guards, reads, outputs) for each in stores]
    outputs = [recorder.result(each) for each in outputs]
    reasons = {
        draws.ties_to_one_call: bool(draws.ties_to_one_call),
        "it stores a new object": not all(each.can_repeat for each in repeated),
        "it takes from an iterator": any(_is_iterator(reads.seen[x].value) for x in guards.places),
        "a debugger ran inside it": not reads.is_whole,
    }
    return (
        outputs,
        [... if isinstance(each, COMPUTED) else each for each in results],
        structure,
        guards,
        [guards.places[id(each)] for each in recorder.closure],
        repeated,
        recorder.reads_offsets,
        next((reason for reason, holds in reasons.items() if holds), ""),
    )


def _detach_from_arrays(module: fx.GraphModule, reads: Reads) -> None:
    """`torch.from_numpy` leaves a constant on the memory of the program's own array."""
    arrays = [each.value for each in reads.seen.values() if isinstance(each.value, np.ndarray)]
    written = (each for node in module.graph.nodes for each in nodes.written_by(node))
    storages = {storage_of(tensor) for each in written for tensor in nodes.tensors_of(each)}
    for node in module.graph.find_nodes(op="get_attr") if arrays else ():
        constant = nodes.constant_of(module, node)
        if not (isinstance(constant, torch.Tensor) and constant.is_cpu and constant.numel()):
            continue
        if any(0 <= constant.data_ptr() - each.ctypes.data < each.nbytes for each in arrays):
            if any(
                storage_of(x) in storages for user in node.users for x in nodes.tensors_of(user)
            ):
                raise GraphError("a function cannot write to a NumPy array. Pass it as a tensor.")
            setattr(module, str(node.target), constant.clone())


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not hasattr(type(value), "write")


def _pairs(given: Any, actual: Any, reads: Reads) -> Iterator[tuple[int, Any]]:
    """The callable got copies of its arguments' containers. Each one's id, with its original."""
    if given is not actual and id(given) in reads.seen:
        yield id(given), actual
        theirs = members(actual)
        for key, member in reads.seen[id(given)].members.items():
            yield from _pairs(member, theirs.get(key), reads)
