"""One capture of a function with its plan, and the test of whether it holds for a call."""

import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from obsrt.agent.devices.device_name import DeviceName
from obsrt.record.keys import FunctionKey
from obsrt.record.running import current_ledger
from obsrt.runtime.capture.guards import StaleError
from obsrt.runtime.capture.tracing import Captured
from obsrt.runtime.eager.context import Context
from obsrt.runtime.eager.hazards import storage_of
from obsrt.runtime.eager.moments import grad_fn_of
from obsrt.runtime.graph import effects, nodes
from obsrt.runtime.graph.aliases import Aliases
from obsrt.runtime.graph.placing import Options
from obsrt.runtime.graph.plan import Plan


class Inputs(list[torch.Tensor]):
    """One call's tensors: the arguments', then those that the function reaches by itself."""

    values: Sequence[Any]  # the object at each of the guards' places


class Trace:
    def __init__(
        self,
        captured: Captured,
        values: Sequence[Any],
        context: Context,
        device: DeviceName,
        name: str,
        jit: str,
    ) -> None:
        self._captured, self._name = captured, name
        inputs = self.inputs(values)
        self._facts = self._facts_of(inputs)
        graph = captured.module.graph
        aliases = Aliases(graph.nodes)
        places = enumerate(graph.find_nodes(op="placeholder"))
        self.written = [index for index, node in places if aliases.is_written(node)]
        """The positions of the inputs that it writes to."""
        self.draws = any(map(nodes.is_random, graph.nodes))
        tags = (getattr(node.target, "tags", ()) for node in graph.nodes)
        self._reshapes = any(torch.Tag.inplace_view in each for each in tags)
        self.python_effect = captured.once or ("it stores state" if captured.changes else "")
        """What a call does beside its ops, if anything."""

        outputs = [nodes.tensor_of(each) for each in nodes.nodes_in(graph.output_node().args)]
        homes = [None if each is None else each.device for each in outputs]
        asked = context.physical.choose(device, {}) if device.type else None
        count = sum(each is ... for each in captured.results)
        self.output_devices = [asked.torch_device if asked and x else x for x in homes[:count]]
        keeps = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        captured.module.meta["obsrt.differentiable"] = keeps
        default = asked.parsed if asked else DeviceName()
        options = Options(context, default, self.output_devices + homes[count:], keeps)
        self.plan = Plan(captured.module, captured.mode, options)
        has_blocks = any(node.target is effects.enter_block for node in graph.nodes)
        self._compiled = None if jit == "off" or has_blocks else _compile(self.plan, name, jit)
        self._has_run = False

    @property
    def is_queueable(self) -> bool:
        """Whether it can run behind the program's back, given that what it writes are handles."""
        return not (self.draws or self.python_effect or self._reshapes)

    @property
    def result_count(self) -> int:
        return len(self._captured.results)

    def inputs(self, values: Sequence[Any]) -> Inputs:
        inputs = Inputs([*values[1], *(values[each] for each in self._captured.closure)])
        inputs.values = values
        return inputs

    def bind(self, roots: Sequence[Any]) -> Inputs:
        """Raises `StaleError` unless it holds for this call."""
        captured = self._captured
        if captured.once:
            raise StaleError(captured.once)
        inputs = self.inputs(captured.guards.check(roots))
        if (now := self._facts_of(inputs)) != self._facts:
            first = next(i for i, each in enumerate(now) if each != self._facts[i]) - len(roots[1])
            name = captured.guards.path(captured.closure[first]) if first >= 0 else "an argument"
            raise StaleError(f"{name} has another device, type, shape or memory")
        return inputs

    def run(self, inputs: Inputs) -> Any:
        started = time.perf_counter()
        computed = iter(self.plan.run(inputs, self._compiled))
        if self._compiled and not self._has_run:
            self._has_run, ledger = True, current_ledger()
            row = ledger.jit_compiles.row(FunctionKey(self._name))
            row.count(0, time.perf_counter() - started)
        results = [next(computed) if each is ... else each for each in self._captured.results]
        for each in self._captured.changes:
            each.make(inputs.values, computed)
        return tree_unflatten(results, self._captured.structure)

    def _facts_of(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Any, ...]]:
        """With the first of them that is the same tensor, and the first on the same memory."""
        same: dict[int, int] = {}
        shared: dict[int, int] = {}
        offsets = self._captured.reads_offsets
        return [
            (
                facts(each),
                same.setdefault(id(each), index),
                shared.setdefault(storage_of(each), index),
                offsets and each.storage_offset(),
            )
            for index, each in enumerate(tensors)
        ]


def facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a fake tensor shows of a real one."""
    strides = tensor.stride() if tensor.layout == torch.strided and not tensor.is_nested else None
    shape = None if strides is None else tensor.shape
    return (
        tensor.dtype,
        shape,
        tensor.device,
        strides,
        tensor.requires_grad,
        grad_fn_of(tensor) is None,
        type(tensor),
    )


def _compile(plan: Plan, name: str, level: str) -> Callable[..., Any]:
    from torch._inductor import list_mode_options

    forward: Any = plan.module.forward
    code = forward.__code__.replace(co_name=name)  # which names its time in the metrics
    named = types.MethodType(types.FunctionType(code, forward.__globals__), plan.module)
    tuning = list_mode_options("max-autotune-no-cudagraphs") if level == "max" else {}
    # Inductor's own generator would give other numbers than PyTorch's.
    return torch.compile(named, dynamic=False, options={**tuning, "fallback_random": True})
