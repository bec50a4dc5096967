"""CUDA's libraries on the simulated GPUs: settings that are only remembered, and idle profilers."""

import enum
from dataclasses import dataclass
from typing import Any

import torch

from obsrt.sim.cuda_surface import refusal

_C: Any = torch._C
_cuda: Any = torch.cuda

# These tune a GPU's speed, and change no result. Each is a getter, its setter and the default.
_SETTINGS = (
    ("get_cudnn_benchmark_limit", "set_cudnn_benchmark_limit", 10),
    ("getCublasWorkspaceSize", "setCublasWorkspaceSize", 0),
    ("getCublasLtWorkspaceSize", "setCublasLtWorkspaceSize", 0),
    ("cudaCachingAllocator_is_enabled", "cudaCachingAllocator_enable", True),
    ("getMemoryMetadata", "setMemoryMetadata", ""),
    ("tunableop_is_enabled", "tunableop_enable", False),
    ("tunableop_tuning_is_enabled", "tunableop_tuning_enable", True),
    ("record_untuned_is_enabled", "record_untuned_enable", False),
    ("tunableop_get_max_tuning_duration", "tunableop_set_max_tuning_duration", 30),
    ("tunableop_get_max_tuning_iterations", "tunableop_set_max_tuning_iterations", 100),
    ("tunableop_get_rotating_buffer_size", "tunableop_set_rotating_buffer_size", 0),
    ("tunableop_get_filename", "tunableop_set_filename", ""),
    (
        "tunableop_get_cublaslt_requested_algo_count",
        "tunableop_set_cublaslt_requested_algo_count",
        8,
    ),
)


def _remember(getter: str, setter: str, value: object) -> None:
    def change(new: object, *options: object) -> None:
        nonlocal value
        value = new

    setattr(_C, f"_cuda_{getter}", lambda: value)
    setattr(_C, f"_cuda_{setter}", change)


class _Runtime:
    """What `torch.cuda.cudart()` returns."""

    cudaError = enum.IntEnum("cudaError", {"success": 0})  # noqa: N815

    def __init__(self) -> None:
        # As with no profiler attached.
        self.cudaProfilerStart = self.cudaProfilerStop = lambda: self.cudaError.success
        self.cudaMemGetInfo = _C._accelerator_getMemoryInfo

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return refusal(f"torch.cuda.cudart().{name}")


class _NoProfiler:
    """NVTX as it is with no profiler attached, for a build that lacks it."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args: 0


@dataclass
class _PlanCache:
    """cuFFT's, which stays empty."""

    device_index: int
    max_size: int = 4096

    @property
    def size(self) -> int:
        return 0

    def clear(self) -> None:
        pass


def install() -> None:
    for setting in _SETTINGS:
        _remember(*setting)
    for name in ("tune_gemm_in_file", "mgpu_tune_gemm_in_file"):  # their results would be empty
        setattr(_cuda.tunable, name, refusal(f"torch.cuda.tunable.{name}"))
    _cuda._cudart = _Runtime()
    _cuda.CudaError.__init__ = lambda self, code: RuntimeError.__init__(
        self, f"CUDA error ({code})"
    )
    if isinstance(_cuda.nvtx._nvtx, _cuda.nvtx.__dict__.get("_NVTXStub", ())):
        _cuda.nvtx._nvtx = _NoProfiler()
    plans: Any = torch.backends.cuda.cufft_plan_cache
    plans.caches.clear()
    vars(torch.backends.cuda)["cuFFTPlanCache"] = _PlanCache
    torch.backends.cudnn.is_acceptable = lambda tensor: False
