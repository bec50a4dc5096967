"""Which attention kernel CUDA would choose on an A100."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C
Backend: Any = _C._SDPBackend

HALVES = (torch.float16, torch.bfloat16)
_SINCE_2_14 = torch.__version__ >= "2.14"


class Call(NamedTuple):
    """The fields of `torch.backends.cuda.SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False


def _against_any(call: Call, *, groups_heads: bool) -> Iterator[str]:
    query, key, value = tensors = call.query, call.key, call.value
    if not query.is_cuda or query.is_nested:
        yield "needs dense tensors on a GPU"
    if any(each.dim() != 4 for each in tensors):
        yield "needs a query, key and value of four dimensions"
    if not query.dtype == key.dtype == value.dtype:
        yield "needs one dtype for the query, key and value"
    if not query.size(0) == key.size(0) == value.size(0):
        yield "needs one batch size for the query, key and value"
    if query.size(2) == 0 or key.size(2) == 0:
        yield "takes no empty sequence"
    shares_one_head = _SINCE_2_14 and key.size(1) == 1
    if groups_heads and (call.enable_gqa or shares_one_head):
        if key.size(1) != value.size(1) or query.size(1) % key.size(1):
            yield "needs the key's and value's heads to be as many, and to divide the query's"
    elif not query.size(1) == key.size(1) == value.size(1):
        yield "needs as many heads in the key and value as in the query"
    if query.size(3) != key.size(3):
        yield "needs one head size for the query and key"
    if query.size(3) != 1 and any(each.stride(3) != 1 for each in tensors):
        yield "needs a stride of 1 in the last dimension"
    if call.attn_mask is not None and call.attn_mask.stride()[-1:] != (1,):
        yield "needs a stride of 1 in the mask's last dimension"


def _against_flash(call: Call) -> Iterator[str]:
    if not _C._get_flash_sdp_enabled():
        yield "is turned off"
    if call.attn_mask is not None:
        yield "takes no mask"
    if call.query.dtype not in HALVES:
        yield f"needs float16 or bfloat16, not {call.query.dtype}"
    yield from _against_any(call, groups_heads=True)
    if call.query.size(3) != call.value.size(3) or call.query.size(3) > 256:
        yield "needs one head size, of at most 256"
    if call.is_causal and call.query.size(2) != call.key.size(2):
        yield "takes is_causal only for a query as long as the key"


def _against_efficient(call: Call) -> Iterator[str]:
    if not _C._get_mem_efficient_sdp_enabled():
        yield "is turned off"
    if call.query.dtype not in (*HALVES, torch.float32):
        yield f"needs float16, bfloat16 or float32, not {call.query.dtype}"
    yield from _against_any(call, groups_heads=_SINCE_2_14)
    unit = 16 // call.query.element_size()
    if any(size == 0 or size % unit for size in (call.query.size(3), call.value.size(3))):
        yield f"needs head sizes that are multiples of {unit}"
    offsets = [each.storage_offset() for each in (call.query, call.key, call.value)]
    if _SINCE_2_14 and any(isinstance(offset, int) and offset % unit for offset in offsets):
        yield "needs tensors that start at a multiple of 16 bytes"


def _against_cudnn(call: Call) -> Iterator[str]:
    if not _C._get_cudnn_sdp_enabled():
        yield "is turned off"
    if is_strictly_deterministic():
        yield "is not deterministic"
    if call.query.dtype not in HALVES:
        yield f"needs float16 or bfloat16, not {call.query.dtype}"
    yield from _against_any(call, groups_heads=True)
    if any(size > 128 or size % 8 for size in (call.query.size(3), call.value.size(3))):
        yield "needs head sizes that are multiples of 8, up to 128"
    if _SINCE_2_14 and call.dropout * 16 % 1:
        yield "needs a dropout that is a multiple of 1/16"
    if call.key.size(2) == 1:
        yield "takes no key of length 1"
    mask = call.attn_mask
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        yield "needs a mask of two or four dimensions, with no gradient"


_RULES: dict[Any, tuple[str, Callable[[Call], Iterator[str]]]] = {
    Backend.FLASH_ATTENTION: ("Flash attention", _against_flash),
    Backend.EFFICIENT_ATTENTION: ("Memory-efficient attention", _against_efficient),
    Backend.CUDNN_ATTENTION: ("cuDNN attention", _against_cudnn),
}


def _objection(backend: Any, call: Call) -> str | None:
    """Only the first, since each rule relies on those before it."""
    name, rules = _RULES[backend]
    reason = next(rules(call), None)
    return reason and f"{name} {reason}."


def is_strictly_deterministic() -> bool:
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warns_only


def choose(call: Call) -> Any:
    """The first backend that takes the call, in the program's order of priority."""
    objections = []
    for backend in map(Backend, _C._get_sdp_priority_order()):
        if backend in _RULES:
            if not (objection := _objection(backend, call)):
                return backend
            objections.append(objection)
        elif backend == Backend.MATH and _C._get_math_sdp_enabled():
            return backend
    switches = ("flash", "mem_efficient", "cudnn")
    if not any(getattr(_C, f"_get_{name}_sdp_enabled")() for name in switches):
        error = "No viable backend for scaled_dot_product_attention was found."
    elif _C._get_overrideable_sdp_enabled():
        error = "Invalid backend."
    else:
        error = "No available kernel. Aborting execution."
    raise RuntimeError(" ".join([error, *objections, "The math kernel is turned off."]))


def install() -> None:
    def can_use(backend: Any) -> Callable[[Call, bool], bool]:
        def answer(call: Call, debug: bool) -> bool:
            if (objection := _objection(backend, call)) and debug:
                warnings.warn(objection, stacklevel=3)
            return not objection

        return answer

    _C._is_flash_attention_available = lambda: True
    _C._can_use_flash_attention = can_use(Backend.FLASH_ATTENTION)
    _C._can_use_mem_efficient_attention = can_use(Backend.EFFICIENT_ATTENTION)
    _C._can_use_cudnn_attention = can_use(Backend.CUDNN_ATTENTION)
