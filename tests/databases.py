"""PyTorch's own operator and module databases, as cases that can be run again and again."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

OPS_IN_A_SLICE, MODULES_IN_A_SLICE, SAMPLES_IN_A_SLICE = 60, 20, 6


class Case(NamedTuple):
    function: Callable
    arguments: tuple  # (args, kwargs)


class Entry(NamedTuple):
    name: str
    make: Callable  # gives its cases, the same each time

    def cases(self, everything):
        seed()
        return list(itertools.islice(self.make(), None if everything else SAMPLES_IN_A_SLICE))


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def _op_cases(op):
    dtypes = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    errors = op.error_inputs("cpu") if op.error_inputs_func else ()
    samples = op.sample_inputs("cpu", dtype, requires_grad=grad)
    for sample in itertools.chain(samples, (each.sample_input for each in errors)):
        yield Case(op, ((sample.input, *sample.args), sample.kwargs))


def _run_module(info, training, constructor, *args, **kwargs):
    module = info.module_cls(*constructor.args, **constructor.kwargs).train(training)
    return module(*args, **kwargs), [*module.parameters(), *module.buffers()]


def _module_cases(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    for training in (True, False):
        inputs = info.module_inputs_func(info, training=training, **options)
        if info.module_error_inputs_func:
            errors = info.module_error_inputs_func(info, training=training, **options)
            inputs = [*inputs, *(each.module_error_input for each in errors)]
        for each in inputs:
            call = each.forward_input
            run = functools.partial(_run_module, info, training, each.constructor_input)
            yield Case(run, (call.args, call.kwargs) if call else ((), {}))


def entries(everything):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    ops, modules = [op for op in op_db if op.supported_dtypes("cpu")], module_db
    if not everything:
        draw = random.Random(0).sample
        ops = [op for op in ops if "norm" in op.name or "_scatter" in op.name] + draw(
            ops, OPS_IN_A_SLICE
        )
        modules = draw(modules, MODULES_IN_A_SLICE)
    return [
        *(Entry(op.full_name, functools.partial(_op_cases, op)) for op in ops),
        *(Entry(each.name, functools.partial(_module_cases, each)) for each in modules),
    ]


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def outcome(case, place=None):
    """Its result, its arguments afterwards and the gradients; or the type of what it raised.

    `place` gives the arguments' tensors their devices.
    """
    leaves, structure = tree_flatten(case.arguments)
    sources = tensors_in(leaves)
    if place:
        placed = iter(place([each.clone() for each in sources]))
        leaves = [next(placed) if isinstance(each, torch.Tensor) else each for each in leaves]
    args, kwargs = tree_unflatten(leaves, structure)
    seed()
    try:
        result = case.function(*args, **kwargs)
    except Exception as error:
        return type(error)
    return _comparable([result, tensors_in(leaves), _gradients(result, sources)])


def _gradients(result, sources):
    ys = [each for each in tensors_in(result) if each.grad_fn]
    xs = [each for each in [*sources, *tensors_in(result)] if each.requires_grad and each.is_leaf]
    if not (ys and xs):
        return None
    try:
        return torch.autograd.grad(ys, xs, [y.detach() * 0.5 for y in ys], allow_unused=True)
    except Exception as error:
        return type(error)


def _comparable(value):
    def plain(each):
        if not isinstance(each, torch.Tensor):
            return each if isinstance(each, float | complex) else repr(each)
        with contextlib.suppress(RuntimeError):
            each = each.detach().to_dense() if each.layout != torch.strided else each.detach()
        is_float8 = each.is_floating_point() and each.element_size() == 1
        return each.cpu().view(torch.uint8) if is_float8 else each.cpu().clone()

    return tree_map(plain, value)


def difference(actual, expected, **tolerance):
    """None if they agree."""
    if isinstance(actual, type) or isinstance(expected, type):
        return None if actual is expected else f"{actual!s:.80} against {expected!s:.80}"
    (ours, our_shape), (theirs, their_shape) = tree_flatten(actual), tree_flatten(expected)
    if our_shape != their_shape:
        return f"{our_shape} against {their_shape}"
    for one, other in zip(ours, theirs, strict=True):
        if isinstance(one, str) or isinstance(other, str):
            if one != other:
                return f"{one!s:.80} against {other!s:.80}"
            continue
        try:
            torch.testing.assert_close(one, other, equal_nan=True, **tolerance)
        except AssertionError as error:
            return " ".join(str(error).split())
    return None
