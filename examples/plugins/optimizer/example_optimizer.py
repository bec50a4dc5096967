"""Fuses `x * sigmoid(x)` into `silu(x)`, in graphs that use the CPU."""

import torch

OBSRT_PLUGIN_API = 1

aten = torch.ops.aten


def register(registry):
    registry.optimizer("CPU", fuse_silu, passes={"constant_folding": False})


def fuse_silu(module):
    graph = module.graph
    if any(
        getattr(node.target, "_schema", None) and node.target._schema.is_mutable
        for node in graph.nodes
    ):
        return  # x might change between the two ops
    for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for x, gate in (product.args, product.args[::-1]):
            if getattr(gate, "target", None) is aten.sigmoid.default and gate.args == (x,):
                product.target, product.args = aten.silu.default, (x,)
                if not gate.users:
                    graph.erase_node(gate)
                break
