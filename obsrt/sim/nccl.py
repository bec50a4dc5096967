"""The backend `nccl` of the simulated GPUs: a gloo group that refuses what NCCL refuses."""

import datetime
import os
import socket
import types
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NO_REDUCTION = ("BAND", "BOR", "BXOR")
_NO_DTYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)

_inherited_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # before simulation hides them
_checked: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


def install() -> None:
    gloo: Any = dist.ProcessGroupGloo

    class ProcessGroupNCCL(gloo):  # type: ignore[misc]
        class Options(gloo._Options):  # type: ignore[misc]
            """Those that tune NCCL are taken, and have nothing to tune."""

            def __init__(self, is_high_priority_stream: bool = False) -> None:
                super().__init__()
                self.is_high_priority_stream = is_high_priority_stream
                self.config = types.SimpleNamespace()
                self._devices = [gloo.create_default_device()]  # for a group that is split off

        def __init__(self, store: Any, rank: int, size: int, options: Options) -> None:
            super().__init__(store, rank, size, timeout=options._timeout)
            self.options.global_ranks_in_group = options.global_ranks_in_group
            self.options.group_name = options.group_name

    # A group is split with a copy of its parent's options.
    gloo._Options.__deepcopy__ = lambda self, memo: ProcessGroupNCCL.Options()
    # Ranks outside a new group call this. Gloo makes a group without them.
    gloo.perform_nocolor_split = lambda self, device: None
    c10d: Any = dist.distributed_c10d
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    if not hasattr(torch._C, "_nccl_version"):  # a CPU build
        vars(torch._C).update(_nccl_version=lambda: 2 << 32 | 27 << 16, _nccl_version_suffix=bytes)
    c10d.ProcessGroupNCCL = vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
    _give_barriers_a_device()


def _give_barriers_a_device() -> None:
    """With none, C++ makes an NCCL barrier's tensor on the real CUDA."""
    group: Any = dist.ProcessGroup
    barrier = group.barrier

    def barrier_on_a_device(self: Any, opts: Any = None, timeout: Any = None) -> Any:
        options: Any = opts
        if not isinstance(opts, dist.distributed_c10d.BarrierOptions):
            options = dist.distributed_c10d.BarrierOptions()
            options.timeout = opts or timeout or options.timeout
        if options.device is None and self.name() == "nccl":
            options.device = torch.device("cuda")
        return barrier(self, options)

    group.barrier = barrier_on_a_device


def reduction(arguments: dict[str, Any]) -> str:
    return dist.ReduceOp.RedOpType(torch.ops._obsrt_sim.kind_of(arguments["reduce_op"])).name


def check(op: str, group: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> None:
    if op == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource. Name the sender.")
    if any(not each.is_cuda for each in tensors):
        raise ValueError("Tensors must be CUDA and dense: NCCL takes none that is on the CPU.")
    if len(devices := {each.device for each in tensors}) > 1:
        raise ValueError(f"NCCL needs a call's tensors on one GPU, not on {devices}.")
    # The members of a list of lists are copied through a buffer.
    direct = [x for each in arguments.values() for x in (each if type(each) is list else [each])]
    for each in direct:
        if isinstance(each, Tensor) and not _is_dense(each):
            raise ValueError("Tensors must be contiguous. Call .contiguous() before a collective.")
    if tensors[0].dtype in _NO_DTYPE:
        raise TypeError(f"{tensors[0].dtype} is not supported for NCCL process group.")
    if "reduce_op" in arguments and (name := reduction(arguments)) in _NO_REDUCTION:
        raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")
    if op != "barrier":  # for which NCCL finds a GPU itself, even before set_device
        _check_gpus(group, tensors[0].device.index, arguments.get("dst", arguments.get("src")))


def _is_dense(tensor: Tensor) -> bool:
    """With no gap or overlap, in any order of its dimensions."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def _gpu(index: int) -> str:
    """Which GPU a real machine would use. Launchers may give each rank one, as its `cuda:0`."""
    visible = (os.environ.get("CUDA_VISIBLE_DEVICES") or _inherited_gpus).split(",")
    number = (visible[index].strip() if index < len(visible) else "") or index
    return f"GPU {number} of {socket.gethostname()}, node {os.environ.get('GROUP_RANK', 0)}"


def _check_gpus(group: Any, index: int, peer: int | None) -> None:
    """At a group's first call on a GPU, as NCCL does when it connects the ranks.

    A rank says which GPU it uses before it looks at the others', so the later of two sees both.
    """
    checked = _checked.setdefault(group, set())
    if index in checked:
        return
    store, mine = group.get_group_store(), _gpu(index)
    store.set(f"obsrt/gpu/{group.rank()}", mine)
    for rank in range(group.size()) if peer is None else [peer]:
        key = f"obsrt/gpu/{rank}"
        if rank != group.rank() and store.check([key]) and store.get(key).decode() == mine:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage. Duplicate GPU detected: rank {group.rank()} and "
                f"rank {rank} both use cuda:{index}. Give each rank its own, as with "
                "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))."
            )
    checked.add(index)
