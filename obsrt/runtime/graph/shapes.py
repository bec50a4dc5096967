"""Fake tensors: each node's shape, and the device that eager placement would give it."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from obsrt.agent.devices.device_name import DeviceName
from obsrt.agent.placement.mismatch import CPU
from obsrt.base.errors import GraphError
from obsrt.base.faults import pass_on
from obsrt.runtime.eager.devices import Devices
from obsrt.runtime.eager.moments import grad_fn_of
from obsrt.runtime.graph import gradients, nodes


def new_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


def fake_like(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing(), mode:
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if isinstance(tensor, FakeTensor):
            raise GraphError("a tensor from an earlier capture was kept, and it has no values.")
        if torch.nn.parameter.is_lazy(tensor):
            raise GraphError("a lazy module has no shapes yet. Call it once outside the function.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or is_wrapper:
            raise GraphError(
                "a graph takes dense tensors only: no sparse, nested, quantized or wrapper ones."
            )
        with torch.inference_mode(tensor.is_inference()):  # off, it also turns gradients on
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            memory = torch.empty(length, dtype=tensor.dtype, device=tensor.device)
            fake = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
            if grad_fn_of(tensor) is None:
                return fake.requires_grad_(tensor.requires_grad)
            ones = fake.new_ones((), requires_grad=True)
            computed = ones.expand(tensor.shape).clone()  # which has a grad_fn, and is no view
            computed.data = fake
            return computed


def eager_device(
    tensors: Iterable[torch.Tensor], request: DeviceName, devices: Devices
) -> torch.device:
    """What fits the request; else a GPU rather than the CPU; else the one with most bytes."""
    held: dict[torch.device, int] = defaultdict(int)
    for each in tensors:
        count = each.numel() * each.element_size()
        held[each.device] += count if type(count) is int else 0
    ranked = sorted(held, key=lambda device: (device != CPU, held[device]), reverse=True)
    matching = [device.torch_device for device in devices.matching(request)]
    return next((each for each in ranked if each in matching), (matching or ranked or [CPU])[0])


@contextlib.contextmanager
def relabelled(tensors: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Lets fake tensors pass for being on one device, which is all that a copy would change."""
    moved = {id(each): (each, each.fake_device) for each in tensors if isinstance(each, FakeTensor)}
    for each, _ in moved.values():
        each.fake_device = device
    try:
        yield
    finally:
        for each, original in moved.values():
            each.fake_device = original


@contextlib.contextmanager
def quietly(name: str = "torch._subclasses.fake_tensor") -> Iterator[None]:
    """For a part of PyTorch that logs an error before it raises it."""
    logger = logging.getLogger(name)
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def propagate(module: fx.GraphModule, mode: FakeTensorMode, devices: Devices) -> None:
    """Gives a `val` to each node that has none."""
    for node in module.graph.nodes:
        if "val" in node.meta or node.op == "output" or nodes.changes_mode(node):
            continue
        if node.op == "get_attr":
            value = nodes.constant_of(module, node)
            node.meta["val"] = fake_like(value, mode) if isinstance(value, torch.Tensor) else value
            continue
        try:
            with torch.no_grad(), quietly(), mode:
                node.meta["val"] = _run_fake(module, node, devices)
        except Exception as error:
            pass_on(error)
            raise GraphError(f"the node {nodes.name_of(node)} cannot run: {error}") from error
        check_fits(node, nodes.tensor_of(node))


def check_fits(node: fx.Node, tensor: torch.Tensor | None) -> None:
    """Against the shape and dtype that an input was declared with."""
    shape, dtype = node.meta.get("obsrt.declared", (None, None))
    if tensor is None:
        return
    fits = shape is None or (
        len(shape) == tensor.dim()
        and all(size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True))
    )
    if not fits or dtype not in (None, tensor.dtype):
        raise GraphError(
            f"{nodes.name_of(node)} takes {dtype or 'any dtype'} of shape "
            f"{'any' if shape is None else list(shape)}, not {tensor.dtype} of shape "
            f"{list(tensor.shape)}."
        )


def _run_fake(module: fx.GraphModule, node: fx.Node, devices: Devices) -> Any:
    if node.target is gradients.gradients:
        return [torch.empty_like(each.meta["val"]) for each in nodes.nodes_in(node.args[1])]
    target: Any = node.target
    inputs = [each for source in node.all_input_nodes for each in nodes.tensors_of(source)]
    written = [each for source in nodes.written_by(node) for each in nodes.tensors_of(source)]
    device = eager_device(written or inputs, nodes.marks(node).request, devices)
    nodes.set_device(module, node, device)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if not nodes.rules_of(node) and not nodes.has_subgraphs(node):
        return target(*args, **kwargs)
    with relabelled(inputs, device):
        result = target(*args, **kwargs)
        # An op may return its input, whose label is about to be put back.
        return result.detach() if any(result is each for each in inputs) else result
