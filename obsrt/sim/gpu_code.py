"""What happens to code that only a real GPU can run."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from obsrt.base.errors import ObsrtError
from obsrt.base.installed import AfterImport
from obsrt.base.messages import say_once


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ObsrtError(
            f"obsrt cannot simulate {what}: simulated GPUs run PyTorch's CPU kernels only. "
            "Use the program's plain PyTorch path, or a real GPU."
        )

    return refuse


def install() -> None:
    # Or transformers, seeing a GPU, downloads CUDA binaries in place of its PyTorch layers.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    cuda: Any = torch.cuda
    cuda.CUDAGraph.__new__ = _refusal("CUDA graphs")
    cuda.jiterator._JittedFunction.__call__ = _refusal("a jiterator kernel")
    _profile_host_only()
    for name, patch in {
        "triton.runtime.jit": _refuse_triton,
        "triton.runtime.autotuner": _refuse_autotuning,
        "torch.utils.cpp_extension": _refuse_extensions,
        "torch.utils._triton": _hide_triton,
        "torch._inductor.compile_fx": _bypass_inductor,
    }.items():
        AfterImport(name, lambda name=name, patch=patch: patch(sys.modules[name]))  # type: ignore[misc]


def _profile_host_only() -> None:
    profile: Any = torch.autograd.profiler.profile
    initialize = profile.__init__

    @functools.wraps(initialize)
    def without_device(*args: Any, **kwargs: Any) -> None:
        initialize(*args, **{**kwargs, "use_device": None, "use_cpu": True})

    profile.__init__ = without_device


def _refuse_triton(jit: Any) -> None:
    jit.JITFunction.run = _refusal("a Triton kernel")


def _refuse_autotuning(autotuner: Any) -> None:
    autotuner.Autotuner.run = _refusal("a Triton kernel")


def _hide_triton(module: Any) -> None:
    module.has_triton = lambda: False


def _refuse_extensions(module: Any) -> None:
    build, refuse = module._jit_compile, _refusal("a custom CUDA extension")

    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        if given["with_cuda"] or any(map(module._is_cuda_file, given["sources"])):
            refuse()
        return build(*args, **kwargs)

    module._jit_compile = jit_compile


def _bypass_inductor(module: Any) -> None:
    compile_fx = module.compile_fx

    @functools.wraps(compile_fx)
    def compile_for_sim(graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if not any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
            return compile_fx(graph, inputs, *args, **kwargs)
        say_once("Triton cannot be simulated, so torch.compile runs its GPU graphs op by op.")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module.compile_fx = compile_for_sim
