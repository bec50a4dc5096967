"""The text of placement warnings and errors. It is built only when it will be shown."""

import sys
from collections.abc import Iterator
from typing import TypeVar

import torch

from obsrt.agent.placement.mismatch import Input, Mismatch, Move, nbytes
from obsrt.agent.placement.replicas import Replica, current_replica
from obsrt.agent.placement.rules import Role
from obsrt.base import text
from obsrt.base.thread_state import stack
from obsrt.record import sites
from obsrt.record.keys import Site

T = TypeVar("T")

_MAX_ROWS = 12


def warning(mismatch: Mismatch, site: Site) -> str:
    moved = text.size(sum(nbytes(move.input.tensor) for move in mismatch.moves))
    return _join(
        f"warning: {_headline(mismatch, 'runs')}",
        *sites.describe(site),
        *_rows(mismatch.inputs, mismatch.moves),
        f"{moved} is copied on each such call. Later calls from this line are only counted.",
        f"Fix: {fix(mismatch)}",
    )


def parameter_notice(mismatch: Mismatch, move: Move, site: Site) -> str:
    return _join(
        f"warning: {mismatch.op} copies the Parameter '{move.input.label}' from "
        f"{move.input.tensor.device} to {move.to} on each call.",
        *sites.describe(site),
        f"Fix: {fix(mismatch)}",
    )


def refusal(mismatch: Mismatch, site: Site, why_not_copied: str, torch_said: str) -> str:
    host_only = mismatch.moves[0].input.role is Role.HOST_ONLY
    chosen = "" if host_only else f"{mismatch.device} was chosen because {mismatch.reason}. "
    return _join(
        _headline(mismatch, "would run"),
        *sites.describe(site),
        *_rows(mismatch.inputs, mismatch.moves),
        f"{chosen}{why_not_copied}",
        f"Fix: {fix(mismatch)}",
        *_footer(torch_said),
    )


def generator_refusal(
    op: str, inputs: list[Input], generator: str, device: str, site: Site, torch_said: str
) -> str:
    return _join(
        f"{op} would run on {device}, but argument 'generator' is on {generator}.",
        *sites.describe(site),
        *_rows(inputs, []),
        "No policy moves or swaps a generator, because the numbers would change.",
        f"Fix: {generator_fix(generator, device)}",
        *_footer(torch_said),
    )


def generator_fix(generator: str, device: str) -> str:
    return (
        f'make the generator with torch.Generator(device="{device}"), or draw on {generator} and '
        "move the result."
    )


def is_parameter(tensor: torch.Tensor) -> bool:
    return any(isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base))


def _join(*lines: str) -> str:
    return "\n  ".join(lines)


def _footer(torch_said: str) -> list[str]:
    # Handlers that look for PyTorch's own words still find them.
    said = [f"PyTorch said: {torch_said.strip()}"] if torch_said else []
    return [*said, "More: docs/errors.md#placementerror"]


def _headline(mismatch: Mismatch, runs: str) -> str:
    first = mismatch.moves[0].input
    where = first.tensor.device
    if first.role is Role.HOST_ONLY:
        return f"{mismatch.op} needs argument '{first.label}' on cpu, but it is on {where}."
    return f"{mismatch.op} {runs} on {mismatch.device}, but argument '{first.label}' is on {where}."


def _rows(inputs: list[Input], moves: list[Move]) -> list[str]:
    targets = {move.input.label: move.to for move in moves}
    shown = inputs
    if len(inputs) > _MAX_ROWS:
        shown = sorted(inputs, key=lambda each: each.label not in targets)[:_MAX_ROWS]
    rows = [
        (
            each.label,
            str(each.tensor.device),
            str(each.tensor.dtype).removeprefix("torch.") + _shape(each.tensor),
            text.size(nbytes(each.tensor)),
            f"<- not on {targets[each.label]}" if each.label in targets else "",
        )
        for each in shown
    ]
    hidden = len(inputs) - len(shown)
    return text.table(rows, "<<<><") + ([f"  and {hidden} more"] if hidden else [])


def _shape(tensor: torch.Tensor) -> str:
    return "[nested]" if tensor.is_nested else str(list(tensor.shape))


def fix(mismatch: Mismatch) -> str:
    if (replica := current_replica()) and (foreign := replica.foreign_inputs(mismatch)):
        return _replica_fix(replica, foreign[0])
    if state := _optimizer_state(mismatch):
        return state
    moves = mismatch.moves
    for move in moves:
        if is_parameter(move.input.tensor):
            return (
                f"'{move.input.label}' is a Parameter, so its module was never moved to {move.to}. "
                "Layers in a plain list or dict are not moved, trained or saved: "
                "hold them in nn.ModuleList or nn.ModuleDict."
            )
    first = moves[0]
    if first.input.role is Role.HOST_ONLY:
        return f"keep '{first.input.label}' on the CPU when you move the rest of the batch."
    if owner := _plain_attribute(first.input.tensor):
        module, name = owner
        return (
            f"{module}.{name} is a plain attribute, which .to() leaves behind. "
            f'Declare it with self.register_buffer("{name}", ...).'
        )
    return f"move '{first.input.label}' with .to(\"{first.to}\") where it is made or loaded."


def _replica_fix(replica: Replica, foreign: Input) -> str:
    where = f"DataParallel's replica {replica.number} runs on {replica.device}, but"
    if owner := _plain_attribute(foreign.tensor):
        return (
            f"{where} {'.'.join(owner)} is a plain attribute, which all replicas share. "
            f'Declare it with self.register_buffer("{owner[1]}", ...).'
        )
    if is_parameter(foreign.tensor):
        return (
            f"{where} reaches the original module, whose '{foreign.label}' is on "
            f"{foreign.tensor.device}. Replicas get only registered layers: a bound method, "
            "closure or list that is kept as an attribute still points to the original. Look it up "
            "through self on each call, or use DistributedDataParallel."
        )
    return (
        f"{where} '{foreign.label}' is on {foreign.tensor.device}. Name no fixed device inside the "
        "model: use the input's, and pass the batch as tensors, which DataParallel can split."
    )


def _running(kind: type[T]) -> Iterator[T]:
    """The objects whose methods are on the stack."""
    for frame in stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            it := frame.f_locals.get("self"), kind
        ):
            yield it


def _optimizer_state(mismatch: Mismatch) -> str | None:
    inputs = {id(each.tensor) for each in mismatch.inputs if each.tensor.dim()}
    for optimizer in _running(torch.optim.Optimizer):
        for parameter, state in optimizer.state.items():
            for name, value in state.items() if isinstance(state, dict) else ():
                if id(value) in inputs and value.device != parameter.device:
                    return (
                        f"the optimizer's state '{name}' is on {value.device}, but its parameter "
                        f"is on {parameter.device}. Move the model first, and only then make the "
                        "optimizer and call its load_state_dict."
                    )
    return None


def _plain_attribute(tensor: torch.Tensor) -> tuple[str, str] | None:
    """The class and attribute name, if a module that is running holds the tensor unregistered."""
    for module in _running(torch.nn.Module):
        for name, value in vars(module).items():
            if value is tensor or (value is not None and value is tensor._base):
                return type(module).__name__, name
    return None
