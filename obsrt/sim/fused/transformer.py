"""The inference fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

The CPU's functions for them only call other ops, as CUDA's do. Given device tensors, they have
each of those ops charged.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from obsrt.sim.fused.choice import Backend, Call, choose
from obsrt.sim.fused.kernel import Kernels

aten = torch.ops.aten

_CPU = torch._C.DispatchKey.CPU


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *rest: Any,
) -> Any:
    def by_head(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (heads, -1)).transpose(1, 2)

    is_plain = query is key is value and mask is None and not need_weights
    if is_plain and query.shape[2:] == (width,) and query.numel() and width % (8 * heads) == 0:
        alike = by_head(query)
        if choose(Call(alike, alike, alike)) != Backend.MATH:
            query, key, value = map(by_head, linear(query, in_weight, in_bias).chunk(3, 2))
            attended = scaled_dot_product_attention(query, key, value)
            return linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), None
    weights = in_weight, in_bias, out_weight, out_bias
    return aten._native_multi_head_attention.default._op_dk(
        _CPU, query, key, value, width, heads, *weights, mask, need_weights, *rest
    )


def _encoder_layer(*args: Any) -> Any:
    return aten._transformer_encoder_layer_fwd.default._op_dk(_CPU, *args)


KERNELS: Kernels = {
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
