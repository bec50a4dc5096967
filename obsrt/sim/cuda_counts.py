"""Has the simulated kernels make the reads and copies that CUDA's make."""

import ctypes
from collections import defaultdict
from types import SimpleNamespace

import torch

from obsrt.base.cuda_kernels import WAIT, Arguments, Kernel, Step, kernels_of
from obsrt.base.patches import never_compiled
from obsrt.sim.fused.kernel import library

_kernels: dict[str, list[Kernel]] = defaultdict(list)


def install(native: ctypes.CDLL) -> None:
    """Before the library registers its kernels."""
    for kernel in kernels_of():
        for op in kernel.ops:
            # One that is written in Python calls other ops, which make its reads.
            if torch._C._dispatch_has_kernel_for_dispatch_key(op, "PrivateUse1"):
                continue
            _kernels[op].append(kernel)
            native.obsrt_sim_follow_cuda(op.encode(), WAIT in kernel.steps)
    own = library("_obsrt_sim", "FRAGMENT")
    schema = "imitate(str op, Device device, str[] names, Any[] values) -> ()"
    own.impl(own.define(schema), _imitate, "CPU")


@never_compiled
def _imitate(op: str, device: torch.device, names: list[str], values: list[object]) -> None:
    arguments = SimpleNamespace()
    vars(arguments).update(zip(names, values, strict=True))
    with torch._C.DisableTorchFunction():
        for kernel in _kernels[op]:
            for step in kernel.steps if kernel.when(arguments) else ():
                _take(step, arguments, device)


def _take(step: Step, arguments: Arguments, device: torch.device) -> None:
    if step.kind == "read":
        torch.zeros((), device=device).item()
    elif step.kind == "unique":
        torch._unique(torch.zeros(1, device=device))
    elif step.kind == "download":
        host = step.host_side(arguments)
        host.copy_(torch.empty_like(host, device=device))
    else:
        step.host_side(arguments).detach().to(device, non_blocking=step.kind == "queued upload")
