"""Each collective on two ranks, against the result that it must give. Run under torchrun."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

backend, rank = sys.argv[1], int(os.environ["RANK"])
dist.init_process_group(*[backend] * (backend != "none"))
dist.barrier()
dist.group.WORLD.barrier().wait()
torch.cuda.set_device(rank)
is_nccl, other = "gloo" not in backend.split(",")[-1], 1 - rank
assert dist.group.WORLD.name() == ("nccl" if is_nccl else "gloo")


def on_gpu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def mine():
    return on_gpu(1, 2) + 10 * rank


def reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def reductions():
    assert reduced(mine()) == [12, 14] and reduced(mine(), dist.ReduceOp.MAX) == [11, 12]
    assert reduced(mine().bfloat16()) == [12, 14]
    with torch.inference_mode():
        assert reduced(mine()) == [12, 14]
    part = on_gpu(0)
    dist.reduce_scatter_tensor(part, mine())
    assert part.item() == 12 + 2 * rank
    work = dist.all_reduce(x := mine(), async_op=True)
    (result,) = work.get_future().then(lambda done: done.value()).wait()
    assert result.device == x.device and result.tolist() == [12, 14] and work.wait()
    assert functional.all_reduce(mine(), "sum", dist.group.WORLD).tolist() == [12, 14]


def gatherings():
    dist.broadcast(x := mine(), src=1)
    assert x.tolist() == [11, 12]
    dist.all_gather(parts := [mine(), mine()], mine())
    assert torch.cat(parts).tolist() == [1, 2, 11, 12]
    dist.gather(mine(), (parts := [mine(), mine()]) if rank == 0 else None, dst=0)
    assert rank or torch.cat(parts).tolist() == [1, 2, 11, 12]
    dist.scatter(x, [on_gpu(3, 4), on_gpu(5, 6)] if rank == 0 else None, src=0)
    assert x.tolist() == [3 + 2 * rank, 4 + 2 * rank]
    dist.all_to_all_single(x, mine())
    assert x.tolist() == [1 + rank, 11 + rank]
    dist.barrier(device_ids=[rank])


def objects():
    dist.all_gather_object(found := [None, None], {"rank": "x" * rank})
    assert found == [{"rank": ""}, {"rank": "x"}]
    dist.broadcast_object_list(found := [rank, mine()], src=1)
    assert found[0] == 1 and found[1].device == torch.device("cuda:1")
    dist.gather_object(rank, (found := [None, None]) if rank == 0 else None, dst=0)
    assert rank or found == [0, 1]
    dist.scatter_object_list(found := [None], ["a", "b"], src=0)
    assert found == ["ab"[rank]]
    dist.send_object_list(["hello"], dst=1) if rank == 0 else dist.recv_object_list(found, src=0)
    assert found == [["a", "hello"][rank]]


def groups():
    alone = [dist.new_group([each]) for each in range(2)][rank]
    dist.all_reduce(x := mine(), group=alone)
    assert x.tolist() == mine().tolist()


def a_batch_norm_sees_both_ranks_uneven_batches():
    torch.manual_seed(0)
    batch, weights = torch.randn(2, 5, 3, 4) * 3 + 1
    share = [slice(2), slice(2, None)][rank]
    whole, synced = torch.nn.BatchNorm1d(3), torch.nn.SyncBatchNorm(3).cuda()
    whole.weight.data *= 2
    synced.weight.data *= 2
    part = batch[share].cuda().requires_grad_()
    expected, found = whole(batch.requires_grad_()), synced(part)
    expected.backward(weights), found.backward(weights[share].cuda())
    for each in synced.parameters():
        dist.all_reduce(each.grad)
    torch.testing.assert_close(
        [found, part.grad, synced.weight.grad, synced.bias.grad, *synced.buffers()],
        [expected[share], batch.grad[share], whole.weight.grad, whole.bias.grad, *whole.buffers()],
        check_device=False,
    )


def a_synchronize_waits_for_a_collective():
    time.sleep(0.3 * rank)
    dist.all_reduce(x := mine(), async_op=True)
    torch.cuda.synchronize()
    assert x.tolist() == [12, 14]


def what_only_nccl_does():
    assert reduced(mine(), dist.ReduceOp.AVG) == [6, 7]
    assert reduced(mine(), dist._make_nccl_premul_sum(2.0)) == [24, 28]
    assert reduced(on_gpu(rank, 1, 0, dtype=torch.bool)) == [True, True, False]
    dist.reduce(x := mine(), dst=0, op=dist.ReduceOp.AVG)
    assert x.tolist() == [[6, 7], [11, 12]][rank]
    dist.reduce_scatter_tensor(part := on_gpu(0), x := mine(), dist.ReduceOp.AVG)
    assert part.item() == 6 + rank and x.tolist() == mine().tolist()
    stacked = torch.empty(2, 2, device="cuda", dtype=torch.float8_e4m3fn)
    dist.all_gather_into_tensor(stacked, mine().to(stacked.dtype))
    assert stacked.float().tolist() == [[1, 2], [11, 12]]
    dist.all_gather(parts := [on_gpu(0), on_gpu(0, 0)], mine()[: rank + 1])
    assert torch.cat(parts).tolist() == [1, 11, 12]
    dist.all_to_all(parts := [on_gpu(*[0] * (rank + 1)) for _ in "ab"], [mine()[:1], mine()])
    assert torch.cat(parts).tolist() == [[1, 11], [1, 2, 11, 12]][rank]
    with dist._coalescing_manager(device=x.device):
        dist.broadcast(x := mine(), src=0, async_op=True)
        dist.broadcast(y := mine(), src=1, async_op=True)
    assert torch.cat([x, y]).tolist() == [1, 2, 11, 12]


def sends_and_receives():
    dist.send(mine(), dst=1, tag=1) if rank == 0 else dist.recv(x := mine(), src=0, tag=2)
    assert rank == 0 or x.tolist() == [1, 2]
    both = [dist.P2POp(dist.irecv, x := mine(), other), dist.P2POp(dist.isend, mine(), other)]
    works, deadline = dist.batch_isend_irecv(both), time.monotonic() + 60
    while not all(work.is_completed() for work in works):
        assert time.monotonic() < deadline
    assert all(work.wait() for work in works * 2) and x[0] == 1 + 10 * other


def what_nccl_refuses():
    if "cpu:" not in backend:
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="must be CUDA"):
        dist.all_gather([torch.ones(2), torch.ones(2)], mine())
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(on_gpu(1, 2, 3)[::2])
    with pytest.raises(TypeError, match="int16"):
        dist.all_reduce(mine().short())
    with pytest.raises(ValueError, match="BOR"):
        dist.all_reduce(mine().int(), dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="recvAnysource"):
        dist.recv(mine())


def what_gloo_refuses():
    assert reduced(torch.ones(1)) == [2]
    with pytest.raises(RuntimeError, match="gloo cannot send"):
        dist.send(mine(), other)


checks = [reductions, gatherings, objects, groups, a_synchronize_waits_for_a_collective]
checks += [a_batch_norm_sees_both_ranks_uneven_batches]
only_nccl = [what_only_nccl_does, sends_and_receives, what_nccl_refuses]
for check in checks + (only_nccl if is_nccl else [what_gloo_refuses]):
    check()
dist.barrier(device_ids=[rank])
dist.destroy_process_group()
print("all is well")
