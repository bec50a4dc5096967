"""Ops that PyTorch expects of an accelerator and has no CPU kernel for."""

import torch
from torch import Tensor

from obsrt.sim.fused.kernel import library


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input = _biased(input_gates, input_bias).chunk(3, 1)
    from_hidden = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset = (from_input[0] + from_hidden[0]).sigmoid()
    keep = (from_input[1] + from_hidden[1]).sigmoid()
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return candidate + keep * (hidden - candidate), reset


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """CUDA's also counts integers, as a mixture of experts does with its tokens."""
    if values.dtype == torch.bool:
        raise NotImplementedError("\"histc\" not implemented for 'Bool'")
    real = values if values.is_floating_point() or values.is_complex() else values.double()
    return torch.histc(real, bins, min, max, out=real.new_empty(bins)).to(values.dtype)


def register() -> None:
    aten = library("aten")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # autograd differentiates their parts
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
    aten.impl("histc", _histc, "PrivateUse1")
    # The CPU's has no bytes behind it, and its mark would not survive relabelling.
    aten.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")
    aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    # Keeps nn.TransformerEncoder from packing its input into a nested tensor.
    aten.impl("_nested_tensor_from_mask_left_aligned", lambda tensor, mask: False, "PrivateUse1")
