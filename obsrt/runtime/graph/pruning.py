"""Cuts a graph down to what some fetches need, as a `GraphModule` that can be planned."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import networkx
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from obsrt.agent.devices.device_name import DeviceName
from obsrt.base.errors import GraphError
from obsrt.runtime.eager.hazards import storage_of
from obsrt.runtime.graph import gradients, nodes, shapes
from obsrt.runtime.graph.aliases import Aliases
from obsrt.runtime.graph.builder import Graph
from obsrt.runtime.graph.nodes import aten


class Pruned(NamedTuple):
    module: fx.GraphModule
    inputs: list[fx.Node]  # of the whole graph: the feeds and variables that the module takes
    has_gradients: bool


def prune(
    graph: Graph,
    fetches: Sequence[fx.Node],
    targets: Sequence[fx.Node],
    feeds: Mapping[fx.Node, torch.Tensor],
    mode: FakeTensorMode,
) -> Pruned:
    created = {node: index for index, node in enumerate(graph.order)}
    whole = list(networkx.lexicographical_topological_sort(graph.order, created.__getitem__))
    aliases, position = Aliases(whole), {node: index for index, node in enumerate(whole)}

    def before(node: fx.Node) -> Iterator[fx.Node]:
        if node not in feeds:
            yield from graph.order.predecessors(node)
            # A write through a view has no edge to a later reader. One to a variable runs only
            # if it is asked for.
            for source in node.all_input_nodes:
                if aliases.root(source) not in lasting:
                    yield from (w for w in aliases.writers(source) if position[w] < position[node])

    lasting = {aliases.root(node) for node in whole if node.op == "placeholder"}
    needed = nodes.reachable([*fetches, *targets], before)
    ordered = [node for node in whole if node in needed]
    unfed = [n for n in ordered if n.meta.get("obsrt.kind") == "placeholder" and n not in feeds]
    if unfed:
        raise GraphError(f"these fetches need a feed for {', '.join(map(nodes.name_of, unfed))}.")
    return _Copier(graph, ordered, aliases, feeds, mode).copy(fetches)


class _Copier:
    def __init__(
        self,
        graph: Graph,
        ordered: list[fx.Node],
        aliases: Aliases,
        feeds: Mapping[fx.Node, torch.Tensor],
        mode: FakeTensorMode,
    ) -> None:
        self._graph, self._ordered, self._aliases = graph, ordered, aliases
        self._feeds, self._mode = feeds, mode
        self._module = fx.GraphModule(torch.nn.Module(), fx.Graph())
        self._gradients = [n for n in ordered if n.target is gradients.gradients and n not in feeds]
        self._xs = {x for node in self._gradients for x in nodes.nodes_in(node.args[1])}
        self._raw: dict[fx.Node, fx.Node] = {}  # what writers get
        self._watched: dict[fx.Node, fx.Node] = {}  # what gradients are taken for
        self._read: dict[fx.Node, fx.Node] = {}  # what readers get

    def copy(self, fetches: Sequence[fx.Node]) -> Pruned:
        inputs = [node for node in self._ordered if self._is_input(node)]
        for node in inputs:
            self._raw[node] = self._input(node)
        position = {node: index for index, node in enumerate(self._ordered)}
        results, fetched = {}, set(fetches)
        for node in self._ordered:
            results[node] = self._read[node] = self._copy(node)
            if node in fetched and any(
                position.get(writer, -1) > position[node] for writer in self._aliases.writers(node)
            ):
                results[node] = self._call(aten.clone.default, node, results[node])
            if node in self._xs:
                self._watch(node)
        self._module.graph.output([results[node] for node in fetches])
        return Pruned(self._module, inputs, bool(self._gradients))

    def _is_input(self, node: fx.Node) -> bool:
        kind = node.meta.get("obsrt.kind")
        is_written = kind == "constant" and self._aliases.is_written(node)
        return node in self._feeds or kind == "variable" or is_written

    def _input(self, node: fx.Node) -> fx.Node:
        tensor = self._feeds[node] if node in self._feeds else node.meta["obsrt.value"]
        shapes.check_fits(node, tensor)
        made = self._module.graph.placeholder(f"input{len(self._raw)}")
        made.meta["val"] = shapes.fake_like(tensor, self._mode).detach()
        made.meta["obsrt.storage"] = storage_of(tensor)
        return nodes.mark(made, name=nodes.name_of(node))

    def _copy(self, node: fx.Node) -> fx.Node:
        colocation = self._graph.colocation
        request, group = colocation.request_of(node), colocation.group_of(node)
        if node.op == "placeholder" or node in self._feeds:
            if node not in self._raw:
                self._raw[node] = nodes.add_constant(self._module, node.meta["obsrt.value"])
                nodes.mark(self._raw[node], name=nodes.name_of(node))
            made = self._raw[node]
            if str(request) or (group and made.op == "get_attr"):  # it may have to be brought there
                made = self._call(aten.alias.default, node, made)
        else:
            made = self._module.graph.node_copy(node, self._read.__getitem__)
            for written in nodes.written_by(node):
                if written in self._raw:
                    made.replace_input_with(self._read[written], self._raw[written])
            if node.target is gradients.gradients:
                self._finish_gradients(node, made)
        return nodes.mark(made, request=request, group=group)

    def _watch(self, node: fx.Node) -> None:
        watched = self._watched[node] = self._call(gradients.watch, node, self._read[node])
        is_overwritten = self._aliases.is_written(node) and node not in self._raw
        self._read[node] = (
            self._call(aten.clone.default, node, watched) if is_overwritten else watched
        )

    def _finish_gradients(self, node: fx.Node, made: fx.Node) -> None:
        made.update_arg(1, [self._watched[x] for x in nodes.nodes_in(node.args[1])])
        later = self._gradients[self._gradients.index(node) + 1 :]
        made.kwargs = {
            "differentiable": node in nodes.reachable(later, lambda each: each.all_input_nodes),
            "last": not later,
        }

    def _call(self, function: Any, node: fx.Node, argument: fx.Node) -> fx.Node:
        made = self._module.graph.call_function(function, (argument,))
        made.meta["obsrt"] = nodes.marks(node)._replace(request=DeviceName())
        return made
