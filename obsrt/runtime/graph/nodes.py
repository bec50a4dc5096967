"""What obsrt needs to know about a node of a `torch.fx` graph.

Graphs hold ops as the program called them (`aten::linear`, in-place ones too), because those run
on any device. Placeholders are tensors that live somewhere, and attributes are constants.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from obsrt.agent.devices.device_name import DeviceName
from obsrt.agent.placement.rules import Rules, rules_for
from obsrt.record.keys import Site
from obsrt.runtime.eager.schema import is_switched_on
from obsrt.runtime.graph import effects

T = TypeVar("T")
aten = torch.ops.aten

_CHANGE_MODES = "_set_grad_enabled _enter_autocast _exit_autocast enter_block exit_block".split()


class Marks(NamedTuple):
    """Kept in `node.meta["obsrt"]`."""

    name: str = ""
    request: DeviceName = DeviceName()
    group: str | None = None
    site: Site | None = None


def marks(node: fx.Node) -> Marks:
    found: Marks = node.meta.get("obsrt") or Marks()
    return found


def mark(node: fx.Node, **changes: Any) -> fx.Node:
    node.meta["obsrt"] = marks(node)._replace(**changes)
    return node


def name_of(node: fx.Node) -> str:
    found = marks(node)
    return found.name or (f"{node.name} at {found.site.label}" if found.site else node.name)


def rules_of(node: fx.Node) -> Rules | None:
    if not isinstance(node.target, OpOverload) or node.target.namespace == "prim":
        return None
    schema = node.target._schema
    if not torch._C._dispatch_has_kernel(node.target.name()):  # such as aten::sym_size
        return None
    return rules_for(schema.name, schema.overload_name)


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults."""
    target: Any = node.target
    parameters = target._schema.arguments if isinstance(target, OpOverload) else []
    given = {
        **dict(zip((each.name for each in parameters), node.args, strict=False)),
        **node.kwargs,
    }
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return found


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found, pending = set(), list(starts)
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += neighbours(each)
    return found


def written_by(node: fx.Node) -> Iterator[fx.Node]:
    rules, target = rules_of(node), node.target
    if target in effects.WRITE:
        yield node.all_input_nodes[0]
    if rules and isinstance(target, OpOverload):
        values = list(arguments(node).values())
        for position, parameter in enumerate(target._schema.arguments):
            if parameter.is_write or rules.writes_undeclared(position, values):
                yield from nodes_in(values[position])


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return is_switched_on(arguments(node))


def is_pure(node: fx.Node) -> bool:
    """Whether its result is all that it does, and follows from its arguments alone."""
    target = node.target
    if target is operator.getitem:
        return True
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "prims")
        and bool(target._schema.returns)
        and not is_random(node)
        and not any(True for _ in written_by(node))
    )


def changes_mode(node: fx.Node) -> bool:
    """Whether it turns gradients, inference or autocast on or off for the nodes after it."""
    name = getattr(node.target, "__name__", "")
    return name in _CHANGE_MODES


def uses_autocast(graph: fx.Graph) -> bool:
    return torch._C._is_any_autocast_enabled() or any(
        "autocast" in getattr(node.target, "__name__", "") for node in graph.nodes
    )


def has_subgraphs(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def is_move(node: fx.Node) -> bool:
    """A copy that changes nothing but the device."""
    if node.target is not aten._to_copy.default:
        return False
    source, given = tensor_of(node.all_input_nodes[0]), arguments(node)
    return (
        source is not None
        and given["dtype"] in (None, source.dtype)
        and given["memory_format"] in (None, torch.preserve_format)
        and given["layout"] in (None, source.layout)
        and not given["pin_memory"]
    )


def tensor_of(node: fx.Node) -> torch.Tensor | None:
    """Its fake result, if that is one tensor."""
    value = node.meta.get("val")
    return value if isinstance(value, torch.Tensor) else None


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def bytes_of(node: fx.Node) -> int:
    """Of all its results. One whose size depends on data counts as its largest input."""
    counts = [each.numel() * each.element_size() for each in tensors_of(node)]
    if all(type(each) is int for each in counts):
        return sum(counts)
    if "obsrt.bytes" not in node.meta:
        node.meta["obsrt.bytes"] = max(map(bytes_of, node.all_input_nodes), default=0)
    return int(node.meta["obsrt.bytes"])


def constant_of(module: torch.nn.Module, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def add_constant(module: fx.GraphModule, value: Any) -> fx.Node:
    """At the graph's point of insertion."""
    count = module.meta["obsrt.constants"] = module.meta.get("obsrt.constants", 0) + 1
    name = f"_obsrt_constant{count}"
    if isinstance(value, torch.Tensor):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)
    return module.graph.get_attr(name)


def set_device(module: fx.GraphModule, node: fx.Node, device: torch.device) -> None:
    """Fills in its `device` argument, and those in its subgraphs, which run as one op."""
    if "device" in arguments(node):
        set_argument(node, "device", device)
    for source in node.all_input_nodes if has_subgraphs(node) else ():
        inner = constant_of(module, source) if source.op == "get_attr" else None
        if isinstance(inner, fx.GraphModule):
            inner = copy_of(inner)
            for each in list(inner.graph.nodes):
                if each.target is aten._assert_tensor_metadata.default:
                    inner.graph.erase_node(each)
                else:
                    set_device(inner, each, device)
            inner.recompile()
            with module.graph.inserting_before(node):
                placed = add_constant(module, inner)
            placed.meta["val"] = inner
            node.replace_input_with(source, placed)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With a graph of its own, and the same constants."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    return copy


def pin_moves(graph: fx.Graph) -> None:
    """Turns each `to` that changed the device into a copy with a request for that device."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) not in (aten.to, aten._to_copy):
            continue
        source, result = tensor_of(node.all_input_nodes[0]), tensor_of(node)
        if source is not None and result is not None and source.device != result.device:
            layout = arguments(node).get("memory_format")
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": result.dtype, "device": result.device, "memory_format": layout}
            mark(node, request=DeviceName.parse(result.device))
