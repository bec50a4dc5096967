"""Carries the simulated GPUs' collectives on gloo, over the host's views of the same bytes."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from obsrt.base.patches import never_compiled
from obsrt.sim import nccl
from obsrt.sim.fused.kernel import library

_C: Any = torch._C._distributed_c10d
_native: Any = torch.ops._obsrt_sim

# Each op writes its first argument. Those that are marked also read it.
_OPS = """
    broadcast_* allreduce_* allreduce_coalesced_* reduce_* send* recv_ recv_any_source_ barrier*
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ gather_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_
    alltoall_ alltoall_base_
""".split()
_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}
# NCCL takes these tensors as plain memory, where gloo minds their shapes.
_FLAT = _POINT_TO_POINT | {
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
}


class _Thread(threading.local):
    batch: list[Any] | None = None  # the works of several calls that the program waits for as one


_thread = _Thread()


def install() -> None:
    for marked in _OPS:
        name = marked.rstrip("*")
        # c10d's own kernel for the device would pass its tensors to gloo.
        replaced = torch.library.get_kernel(f"c10d::{name}", "PrivateUse1")
        kernel = functools.partial(_kernel, name, marked != name, replaced)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            library("c10d").impl(name, kernel, "PrivateUse1", with_keyset=True)
    _install_batches()


def _install_batches() -> None:
    group: Any = dist.ProcessGroup
    start, end = group._start_coalescing, group._end_coalescing

    def start_coalescing(self: Any, device: torch.device) -> None:
        if not _is_carried(self, device):
            return start(self, device)  # type: ignore[no-any-return]
        _thread.batch = []
        return None

    def end_coalescing(self: Any, device: torch.device) -> Any:
        if not _is_carried(self, device):
            return end(self, device)
        works, _thread.batch = _thread.batch or [], None
        together = torch.futures.collect_all([work.get_future() for work in works])
        return _C._create_work_from_future(together)

    group._start_coalescing, group._end_coalescing = start_coalescing, end_coalescing


def _is_carried(group: Any, device: torch.device) -> bool:
    return device.type == "cuda" and isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


@never_compiled
def _kernel(name: str, in_place: bool, replaced: Any, keys: Any, /, *args: Any) -> Any:
    schema = getattr(torch.ops.c10d, name).default._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False))
    group, tensors = dist.ProcessGroup.unbox(given["process_group"]), _tensors(args)
    device = next((each.device for each in tensors if each.is_cuda), None)
    if device is None or not _is_carried(group, device):
        return replaced.call_boxed(keys, *args)

    if group.name() == "nccl":
        nccl.check(name, group, given, tensors)
    elif name in _POINT_TO_POINT:
        raise RuntimeError(
            "gloo cannot send or receive a GPU's tensor, and crashes if it is given a real one. "
            "Use the backend nccl, or move the tensor to the CPU."
        )
    # Gloo's threads write to the views, which they could not do to those of inference mode.
    with torch.inference_mode(False), torch.no_grad():
        carried = _carry(name, in_place, group, given)
    work = _native.follow(carried, _tensors(args[0]), tensors)
    if _thread.batch is not None:
        _thread.batch.append(dist.Work.unbox(work))
    return (args[0], work) if len(schema.returns) == 2 else work


def _carry(name: str, in_place: bool, group: Any, given: dict[str, Any]) -> Any:
    """Returns gloo's work."""
    is_nccl, gloo = group.name() == "nccl", group._get_backend(torch.device("cuda"))
    carrier = _C.ProcessGroup(group.rank(), group.size())
    carrier.bound_device_id = group.bound_device_id
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    host = tree_map_only(Tensor, _native.as_host, given) | {"process_group": carrier.boxed()}

    def run(name: str, arguments: dict[str, Any]) -> Any:
        op: Any = torch._C._dispatch_find_schema_or_throw(f"c10d::{name}", "")
        result = op.redispatch_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), **arguments)
        return result[-1] if isinstance(result, tuple) else result

    if not is_nccl:
        return run(name, host)
    if name in _FLAT:
        host = tree_map_only(Tensor, lambda x: x.as_strided([x.numel()], [1]), host)
    if "tag" in host:
        host["tag"] = 0  # NCCL has none, and pairs sends with receives in their order
    if "reduce_op" in host:
        _reduce_as_nccl(host, in_place, group)
    else:  # gloo knows no 8-bit floats
        host = tree_map_only(Tensor, lambda x: x.view(torch.uint8) if x.itemsize == 1 else x, host)
    if name in ("allgather_", "alltoall_") and len({x.shape for x in _tensors(host)}) > 1:
        return _exchange_uneven(run, host, group.size())
    return run(name, host)


def _reduce_as_nccl(host: dict[str, Any], in_place: bool, group: Any) -> None:
    """Rewrites what gloo lacks as a sum of scaled inputs."""
    reduction, source = nccl.reduction(host), list(host)[0 if in_place else 1]
    if host.get("root_rank", group.rank()) != group.rank():  # gloo would leave partial sums there
        host[source] = tree_map_only(Tensor, Tensor.clone, host[source])
    dtype, factor = _tensors(host[source])[0].dtype, None
    if reduction == "AVG" and dtype.is_floating_point:
        factor = 1 / group.size()
    elif reduction == "PREMUL_SUM":
        factor = _native.factor_of(host["reduce_op"])
    elif reduction == "SUM" and dtype == torch.bool:
        host["reduce_op"] = _native.reduction(int(_C.ReduceOp.MAX))
    if factor is not None:
        scale: Any = Tensor.mul_ if in_place else Tensor.mul
        host[source] = tree_map_only(Tensor, lambda x: scale(x, factor), host[source])
        host["reduce_op"] = _native.reduction(int(_C.ReduceOp.SUM))


def _exchange_uneven(run: Callable[..., Any], host: dict[str, Any], ranks: int) -> Any:
    """Lists of tensors of several sizes, which gloo only takes as the parts of one tensor."""
    outputs, inputs = _tensors(host["output_tensors"]), host["input_tensors"]
    inputs = inputs * ranks if len(inputs) == 1 else inputs
    sizes = [each.numel() for each in outputs]
    received = outputs[0].new_empty(sum(sizes))
    work = run(
        "alltoall_base_",
        {
            "output": received,
            "input": torch.cat([each.flatten() for each in inputs]),
            "process_group": host["process_group"],
            "output_split_sizes": sizes,
            "input_split_sizes": [each.numel() for each in inputs],
        },
    )
    dist.Work.unbox(work).wait()
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view(output.shape))
    return work
