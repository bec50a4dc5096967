"""`scaled_dot_product_attention` by CUDA's own fused ops, and a kernel for each of them.

Autograd, DTensor and torch.compile already know those ops, so they save and shard as on CUDA.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from obsrt.sim.fused import draws, kernel, scratch
from obsrt.sim.fused.choice import Backend, Call, choose
from obsrt.sim.fused.host_attention import Attention
from obsrt.sim.fused.kernel import check_devices, floats, host

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNMASKED, _TOP_LEFT, _BOTTOM_RIGHT = range(3)  # the efficient kernel's kinds of causal mask


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    backend = choose(call) if _needs_a_kernel(call) else Backend.MATH
    if backend == Backend.MATH:
        plain = aten.scaled_dot_product_attention.default._op_dk
        return plain(_COMPOSITE, *call[:-1], scale=scale, enable_gqa=enable_gqa)
    if backend == Backend.CUDNN_ATTENTION:  # its buffers are not public, so another stands in
        is_aligned = not is_causal or query.size(2) == key.size(2)
        if attn_mask is None and is_aligned and query.size(3) == value.size(3):
            return _by_flash(call, scale)
        repeats = query.size(1) // key.size(1)
        if repeats > 1:
            key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
        return _by_efficient(call._replace(key=key, value=value), scale)
    return (_by_flash if backend == Backend.FLASH_ATTENTION else _by_efficient)(call, scale)


def _needs_a_kernel(call: Call) -> bool:
    """PyTorch's own function deals with empty inputs, and words the errors for wrong ones."""
    query, mask = call.query, call.attn_mask
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    return query.is_cuda and all(
        each.device == query.device and each.dtype == query.dtype and each.numel() != 0
        for each in call[:3]
    )


def _by_flash(call: Call, scale: float | None) -> Any:
    tensors, width = list(call[:3]), call.query.size(3)
    if spare := -width % 8:
        tensors = [pad(each, (0, spare)) for each in tensors]
        scale = 1 / math.sqrt(width) if scale is None else scale
    flash = aten._scaled_dot_product_flash_attention.default
    output = flash(*tensors, call.dropout, call.is_causal, False, scale=scale)[0]
    return output[..., :width] if spare else output


def _by_efficient(call: Call, scale: float | None) -> Any:
    query, key, value, bias = call[:4]
    if bias is not None:
        if bias.dtype == torch.bool:
            hidden = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=bias.device)
            bias = torch.where(bias, 0.0, hidden)
        if any(not isinstance(step, int) or step % 8 for step in bias.stride()[:-1]):
            width = bias.size(-1)
            bias = pad(bias, (0, 8 - width % 8))[..., :width]
        bias = bias.expand(*query.shape[:3], key.size(2))
    # The backward kernel needs the sums for a bias's gradient too.
    inputs = (query, key, value) if bias is None else (query, key, value, bias)
    for_backward = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    return aten._scaled_dot_product_efficient_attention.default(
        query, key, value, bias, for_backward, call.dropout, call.is_causal, scale=scale
    )[0]


def _choice(*args: Any, scale: float | None = None, enable_gqa: bool = False) -> int:
    return int(choose(Call(*args)._replace(enable_gqa=enable_gqa)))


def _on_host(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    causal: int,
    scale: float | None,
    dropout: float,
    seed: Tensor,
    *,
    again: bool = False,
) -> Attention:
    query, key, value, bias = inputs
    check_devices(*inputs)
    if key.size(2) != value.size(2):
        raise RuntimeError("Key and Value must have the same sequence length")
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    shape, dropped = (*query.shape[:3], key.size(2)), None
    if dropout > 0 and again:
        dropped = draws.repeat(shape, dropout, seed)
    elif dropout > 0:
        dropped = draws.draw(shape, dropout, query.device, seed)
    diagonal = (None, 0, key.size(2) - query.size(2))[causal]
    bias = None if bias is None else host(bias)
    return Attention(host(query), host(key), host(value), bias, diagonal, scale, dropped)


def _fill(targets: list[Tensor], results: tuple[Tensor, ...], held: list[Tensor]) -> None:
    """`held` is only there to stay allocated until the kernel is done."""
    for target, result in zip(targets, results, strict=False):
        host(target).copy_(result)


def _by_position(like: Tensor, width: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        raise NotImplementedError("obsrt cannot simulate flash attention's debug mask.")
    output, sums = torch.empty_like(query), floats(query, *query.shape[:3])
    held = scratch.flash_forward(query, key, dropout_p)
    seed, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    causal = _BOTTOM_RIGHT if is_causal else _UNMASKED
    attention = _on_host((query, key, value, None), causal, scale, dropout_p, seed)
    _fill([output, sums], attention.forward(), held)
    return output, sums, None, None, query.size(2), key.size(2), seed, unused, query.new_empty(0)


def _flash_backward(
    gradient: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return None, None, None
    dropout, is_causal, seed, _ = rest[-4:]
    held = scratch.packed(gradient) + scratch.packed(output)
    gradients = [torch.empty_like(each) for each in (query, key, value)]
    held += scratch.flash_backward(query) + scratch.ungrouped(query, key, value)
    causal = _BOTTOM_RIGHT if is_causal else _UNMASKED
    attention = _on_host((query, key, value, None), causal, scale, dropout, seed, again=True)
    results = attention.backward(host(gradient), host(output), host(sums), for_bias=False)
    _fill(gradients, results, held)
    return tuple(gradients)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_sums: bool,
    dropout_p: float = 0.0,
    causal: int = _UNMASKED,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, heads, length, _ = query.shape
    output = _by_position(query, value.size(3))
    sums = floats(query, batch, heads, scratch.round_up(length, 32) if with_sums else 0)
    seed, unused = (torch.zeros((), dtype=torch.int64) for _ in range(2))  # on the host, as CUDA's
    held = scratch.efficient_forward(output)
    attention = _on_host((query, key, value, bias), causal, scale, dropout_p, seed)
    _fill([output, sums[..., :length]] if with_sums else [output], attention.forward(), held)
    return output, sums, seed, unused


def _efficient_backward(
    gradient: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    sums: Tensor,
    seed: Tensor,
    unused: Tensor,
    dropout_p: float,
    wanted: list[bool],
    causal: int = _UNMASKED,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return None, None, None, None
    held = scratch.packed(gradient)
    gradients = [_by_position(each, each.size(3)) for each in (query, key, value)]
    if for_bias := bias is not None and wanted[3]:
        padded = query.new_empty(*query.shape[:3], scratch.round_up(key.size(2), 16))
        gradients.append(padded[..., : key.size(2)])
    held += scratch.ungrouped(query, key, value) + scratch.efficient_backward(query, value)
    attention = _on_host((query, key, value, bias), causal, scale, dropout_p, seed, again=True)
    saved = host(output), host(sums)[..., : query.size(2)]
    _fill(gradients, attention.backward(host(gradient), *saved, for_bias=for_bias), held)
    return (*gradients, None)[:4]


def _swapped(*tensors: Any) -> list[Any]:
    return [None if each is None else each.transpose(1, 2) for each in tensors]


def _inner_efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    starts: Tensor | None,
    key_starts: Tensor | None,
    longest: int | None,
    longest_key: int | None,
    dropout_p: float,
    causal: int,
    with_sums: bool = False,
    *,
    scale: float | None = None,
    **others: object,
) -> tuple[Any, ...]:
    """What `torch.nn.attention.bias` calls. It has positions before heads."""
    if starts is not None or any(each is not None for each in others.values()):
        raise NotImplementedError("obsrt cannot simulate attention on packed sequences or windows.")
    query, key, value = _swapped(query, key, value)
    output, *saved = _efficient(query, key, value, bias, with_sums, dropout_p, causal, scale=scale)
    return *_swapped(output), *saved, query.size(2), key.size(2)


def _inner_efficient_backward(*args: Any, scale: float | None = None) -> tuple[Any, ...]:
    gradient, query, key, value, output = _swapped(*args[:4], args[5])
    sums, dropout, seed, unused, causal, for_bias = args[-6:]
    saved = query, key, value, args[4], output, sums, seed, unused
    wanted = [True, True, True, for_bias]
    *gradients, of_bias = _efficient_backward(
        gradient, *saved, dropout, wanted, causal, scale=scale
    )
    return *_swapped(*gradients), of_bias


KERNELS: kernel.Kernels = {
    "scaled_dot_product_attention": _attention,
    "_fused_sdp_choice": _choice,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_efficient_attention_forward": _inner_efficient,
    "_efficient_attention_backward": _inner_efficient_backward,
}


def install() -> None:
    kernel.register({"scaled_dot_product_attention": _attention}, "AutogradPrivateUse1")
    # In inference mode torch.compile and subclasses get the whole op, and ask for its parts here.
    aten.scaled_dot_product_attention.default.py_impl(_COMPOSITE)(kernel.sealed(_attention))
