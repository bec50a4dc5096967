"""Gradients that replace an op's own, while a tape with their registry records."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from obsrt.base.errors import OpError
from obsrt.runtime.eager import schema, state


class Recorded(NamedTuple):
    """What a gradient function is told of the op."""

    inputs: tuple[torch.Tensor, ...]
    outputs: tuple[torch.Tensor, ...]
    attrs: Mapping[str, object]


Gradient = Callable[..., Any]
"""Takes a `Recorded` and each output's gradient. Returns each input's gradient, or None for it."""


class GradientRegistry:
    def __init__(self) -> None:
        self.gradients: dict[str, Gradient] = {}

    def register(self, op: str, gradient: Gradient | None = None) -> Any:
        """Also works as a decorator."""
        if gradient is None:
            return lambda gradient: self.register(op, gradient)
        rules = schema.overloads(op)[0].rules
        if rules.mutates:
            raise OpError(f"{op} writes to its input, so its gradient cannot be replaced.")
        if rules.op in self.gradients:
            raise OpError(f"this registry already has a gradient for {rules.op}.")
        self.gradients[rules.op] = gradient
        return gradient


def op_name(function: Any) -> str:
    """`torch.relu`, `F.relu`, `Tensor.relu` and `torch.ops.aten.relu` are all `aten::relu`."""
    if isinstance(function, torch._ops.OpOverload):
        return str(function._schema.name)
    name = getattr(function, "__name__", "")
    return (
        getattr(function, "_qualified_op_name", None)
        or f"aten::{name.strip('_') if name.startswith('__') else name}"
    )


def applied(
    op: str, attrs: Mapping[str, object], run: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    """`run`, which takes the op's arguments, with the gradient that this thread's tapes give it."""
    registries = (tape.registry for tape in reversed(state.thread.tapes.items()) if tape.registry)
    gradient = next((each.gradients[op] for each in registries if op in each.gradients), None)
    if gradient is None or attrs.get("inplace"):
        return run

    def overridden(arguments: Any) -> Any:
        def forward(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            return run(tree_map_only(torch.Tensor, lambda _: next(given), arguments))

        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        shape: list[Any] = []
        outputs = _Overridden.apply(op, gradient, attrs, forward, shape, *tensors)
        return tree_unflatten(outputs, shape[0])

    return overridden


class _Overridden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: str, gradient: Any, attrs: Any, run: Any, shape: Any, *inputs: Any
    ) -> Any:
        outputs, structure = tree_flatten(run(*inputs))
        shape.append(structure)
        ctx.op, ctx.gradient, ctx.attrs, ctx.inputs = op, gradient, attrs, len(inputs)
        ctx.save_for_backward(*inputs, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        saved = ctx.saved_tensors
        inputs = saved[: ctx.inputs]
        found = ctx.gradient(Recorded(inputs, saved[ctx.inputs :], ctx.attrs), *upstream)
        found = found if isinstance(found, list | tuple) else [found]
        if len(found) != len(inputs):
            raise OpError(
                f"the gradient of {ctx.op} returned {len(found)} values for {len(inputs)} inputs."
            )
        moved = (g if g is None else g.to(x.device) for g, x in zip(found, inputs, strict=True))
        return None, None, None, None, None, *moved


class OverrideMode(TorchFunctionMode):
    """Applies the registries to ordinary torch calls."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A call on a custom device is overridden later, on each of its parts.
        context, name = state.thread.scopes.innermost((None, None))
        in_scope = context and context.custom.get(name)
        if in_scope or any(hasattr(each, "handle") for each in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        attrs = {k: v for k, v in kwargs.items() if not isinstance(v, torch.Tensor)}
        run = applied(op_name(function), attrs, lambda call: function(*call[0], **call[1]))
        return run((args, kwargs))
