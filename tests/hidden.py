"""Counts what DTensors do inside their ops, by the profiler and by obsrt. Run it on two ranks."""

import json
import os
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import obsrt

READS = "aten::_local_scalar_dense", "aten::_to_copy"
COLLECTIVES = "c10d::allreduce_", "c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_"


def innermost(profile, *names):
    """A subclass's op is listed again for its parts, and a simulated kernel may use other ops."""

    def has_parts(event, name=None):
        name = name or event.name
        return any(x.name == name or has_parts(x, name) for x in event.cpu_children)

    def is_part(event):
        parent = event.cpu_parent
        return bool(parent) and (
            (parent.name in names and not has_parts(parent)) or is_part(parent)
        )

    def converts_a_number(event):
        return event.name == "aten::_to_copy" and event.input_shapes[0] == []

    events = (x for x in profile.events() if x.name in names and not converts_a_number(x))
    return Counter(each.name for each in events if not has_parts(each) and not is_part(each))


def counted():
    snapshot = obsrt.current_session().snapshot()
    started = sum(snapshot.collectives_started.values())
    return started, sum(row.calls for row in snapshot.syncs.values())


def main():
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    mesh, x = init_device_mesh("cuda", (2,)), torch.ones(4, 4, device="cuda")
    sharded = distribute_tensor(x, mesh, [Shard(0)])
    cases = {
        "norm": lambda: torch.nn.utils.get_total_norm([sharded]).item(),
        "bool": lambda: bool(sharded.sum().sqrt() > 0),
        "cpu": lambda: sharded.redistribute(mesh, [Replicate()]).to_local().cpu(),
        "redistribution": lambda: sharded.softmax(0).to_local().sum().item(),
        "functional": lambda: all_reduce(x.sum(), "sum", mesh).item(),
    }
    found = {}
    for name, case in cases.items():
        case()
        before = counted()
        with torch.profiler.profile(record_shapes=True) as profile:
            case()
        seen = [innermost(profile, *each).total() for each in (COLLECTIVES, READS)]
        found[name] = seen, [after - x for after, x in zip(counted(), before, strict=True)]
    if not dist.get_rank():
        Path("counts.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
