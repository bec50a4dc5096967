"""Groups of nodes that share a device, and what each group asks for."""

from collections.abc import Sequence

from networkx.utils import UnionFind
from torch import fx

from obsrt.agent.devices.device_name import DeviceName
from obsrt.base.errors import GraphError
from obsrt.runtime.graph import nodes


class Colocation:
    def __init__(self) -> None:
        self._sets = UnionFind()
        self._asking: dict[object, dict[DeviceName, fx.Node]] = {}  # one node for each request

    def join(self, node: fx.Node, others: Sequence[fx.Node | str]) -> None:
        """A string names a group. Nothing changes if the requests conflict."""
        asking = {nodes.marks(node).request: node}
        for other in others:
            for request, theirs in self._asking.get(self._sets[other], {}).items():
                for own, ours in asking.items():
                    if not own.matches(request):
                        raise GraphError(
                            f"{nodes.name_of(ours)} and {nodes.name_of(theirs)} must share a "
                            f"device, but they ask for {own} and {request}."
                        )
                asking.setdefault(request, theirs)
        self._sets.union(node, *others)
        self._asking[self._sets[node]] = asking

    def request_of(self, node: fx.Node) -> DeviceName:
        merged = DeviceName()
        for request in self._asking[self._sets[node]]:
            merged = merged.merge(request)
        return merged

    def group_of(self, node: fx.Node) -> str | None:
        root = self._sets[node]
        return repr(root) if self._sets.weights[root] > 1 else None
