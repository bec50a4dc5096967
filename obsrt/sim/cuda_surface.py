"""Closes `torch.cuda`: a primitive that has no simulation says so, on any build of PyTorch.

Left alone, one would be missing from a CPU build, and would ask for a driver on a CUDA build.
"""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any, NoReturn

import torch

from obsrt.base.errors import ObsrtError

_PRIMITIVES = ("_cuda_", "_gds_", "_nccl_", "_graph_pool_handle")
# Facts of the build.
_NEED_NO_GPU = ("_nccl_version", "_cuda_getCompiledVersion")
_PUBLIC = ("torch.cuda", "torch.backends.cuda", "torch.backends.cudnn")
_CLASSES = ("MemPool", "GreenContext", "CUDAPluggableAllocator")


def refusal(name: str) -> Callable[..., NoReturn]:
    """Its error names the function of `torch.cuda` that the program called, or else `name`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        what = name
        frame: FrameType | None = sys._getframe(1)
        while frame and (module := frame.f_globals.get("__name__", "")).startswith(_PUBLIC):
            if frame.f_code.co_name in frame.f_globals:
                what = f"{module}.{frame.f_code.co_name}"
            frame = frame.f_back
        raise ObsrtError(
            f"obsrt cannot simulate {what}: it needs CUDA's driver or libraries. "
            "Leave the call out, or use a real GPU."
        )

    return refuse


def _is_pytorchs(name: str, value: object) -> bool:
    """A native function, or what a CPU build has in its place."""
    if isinstance(value, BuiltinFunctionType):
        return value.__name__ == name
    return getattr(value, "__module__", None) in ("torch._utils", "torch.cuda.gds")


def _missing(name: str) -> Callable[..., NoReturn]:
    if not name.startswith(_PRIMITIVES):
        raise AttributeError(f"module 'torch._C' has no attribute '{name}'")
    return refusal(f"torch._C.{name}")


def _refused_type(name: str) -> type:
    return type(name.rpartition(".")[2], (), {"__new__": refusal(name)})


def install() -> None:
    """Call it once the simulated primitives are in place."""
    native = vars(torch._C)
    for name, value in list(native.items()):
        unsimulated = name.startswith(_PRIMITIVES) and _is_pytorchs(name, value)
        if unsimulated and not name.startswith(_NEED_NO_GPU):
            native[name] = refusal(f"torch._C.{name}")
    if not torch.backends.cuda.is_built():
        native["__getattr__"] = _missing

    # Some modules took their primitives by name when they were imported.
    for path, module in list(sys.modules.items()):
        if path.startswith("torch.cuda"):
            taken = [name for name in vars(module) if name.startswith(_PRIMITIVES)]
            vars(module).update({name: native[name] for name in taken if name in native})

    cuda: Any = torch.cuda
    for kind in (cuda.gds.GdsFile, *(getattr(cuda, name) for name in _CLASSES)):
        refuse = staticmethod(refusal(f"{kind.__module__}.{kind.__name__}"))
        static = [name for name, member in vars(kind).items() if isinstance(member, staticmethod)]
        for name in ("__new__", *static):
            setattr(kind, name, refuse)
    for name in vars(cuda.sparse):
        if name.endswith("Tensor"):
            setattr(cuda.sparse, name, _refused_type(f"torch.cuda.sparse.{name}"))
    cuda._get_pynvml_handler = refusal("NVML")
