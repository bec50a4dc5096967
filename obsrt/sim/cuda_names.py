"""Makes the simulated GPUs' devices and tensors answer to CUDA's names.

csrc/alias.cpp covers the other direction: a program that writes "cuda" gets a simulated device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext

from obsrt.base.device_labels import label
from obsrt.base.patches import set_attribute


class _Name(str):
    """`sim:0`, which also passes the usual checks for `cuda:0`."""

    @property
    def other(self) -> str:
        return self.replace("sim", "cuda")

    def __eq__(self, text: object) -> bool:
        return str.__eq__(self, text) is True or self.other == text

    def __ne__(self, text: object) -> bool:
        return not self == text

    __hash__ = str.__hash__

    def __contains__(self, part: Any) -> bool:
        return super().__contains__(part) or part in self.other

    def startswith(self, *args: Any) -> bool:
        return super().startswith(*args) or self.other.startswith(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("".join(self),)


def install() -> None:
    _install_on_devices()
    _install_on_tensors()
    for name in torch.cuda.__all__:
        if name.endswith("Tensor"):
            setattr(torch.cuda, name, _LegacyType(name, (), {"dtype": getattr(torch, name).dtype}))
    _install_autocast()


def _install_on_devices() -> None:
    get_type = vars(torch.device)["type"].__get__
    reduce = torch.device.__reduce__

    def device_type(device: torch.device) -> str:
        kind: str = get_type(device)
        return "cuda" if kind == "sim" else kind

    def device_text(device: torch.device) -> str:
        text = label(device)
        if not text.startswith("sim"):
            return text
        # The compiler takes only plain strings for constants.
        return text.replace("sim", "cuda") if TracingContext.try_get() else _Name(text)

    def pickled(device: torch.device) -> Any:
        """As CUDA's, so that the file loads where obsrt is not."""
        make, (kind, *index) = reduce(device)
        return make, ("cuda" if kind == "sim" else kind, *index)

    set_attribute(torch.device, "type", property(device_type))
    set_attribute(torch.device, "__str__", device_text)
    set_attribute(torch.device, "__reduce__", pickled)


def _install_on_tensors() -> None:
    def cuda(self: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        target = torch.device("cuda" if device is None else device)
        if target.type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        return self.to(target, self.dtype, *args, **kwargs)

    convert, set_default = torch.Tensor.type, torch.set_default_tensor_type

    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return convert(self).replace("torch.sim.", "torch.cuda.")
        if legacy := _legacy(dtype):
            return convert(self if self.is_cuda else self.cuda(), legacy.dtype, *args, **kwargs)
        return convert(self, dtype, *args, **kwargs)

    def set_default_tensor_type(kind: Any) -> None:
        legacy = _legacy(kind)
        set_default(getattr(torch, legacy.__name__) if legacy else kind)
        torch.set_default_device("cuda" if legacy else None)

    tensor: Any = torch.Tensor
    tensor.is_cuda = property(lambda self: self.device.type == "cuda")
    tensor.cuda, tensor.type = cuda, type_
    torch.set_default_tensor_type = set_default_tensor_type


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = "cuda") -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _legacy(kind: object) -> _LegacyType | None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), None)
    return kind if isinstance(kind, _LegacyType) else None


def _install_autocast() -> None:
    """These mean CUDA when they are given no device."""

    def for_cuda(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            unnamed = len(args) + len(kwargs) < arity
            return function(*(("cuda", *args) if unnamed else args), **kwargs)

        return call

    torch.is_autocast_enabled = for_cuda(torch.is_autocast_enabled, 1)
    torch.set_autocast_enabled = for_cuda(torch.set_autocast_enabled, 2)
    torch.get_autocast_gpu_dtype = for_cuda(torch.get_autocast_dtype, 1)
    torch.set_autocast_gpu_dtype = for_cuda(torch.set_autocast_dtype, 2)
