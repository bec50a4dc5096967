"""Each case takes `to`, which moves a tensor to the GPU. The judge has `to` do nothing."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from counts import calls, line, total
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import obsrt

POLICIES = ["explicit", "warn", "silent", "silent_for_int32"]


def ones(*shape, **options):
    return torch.ones(shape, **options)


MISMATCHES = {
    "binary": lambda to: to(torch.randn(3)) + torch.randn(3),
    "host first": lambda to: torch.randn(2, 3) @ to(torch.randn(3, 2)),
    "list": lambda to: torch.cat([torch.randn(2), to(torch.randn(3)), torch.randn(1)]),
    "keyword": lambda to: functional.layer_norm(to(torch.randn(2, 3)), [3], weight=torch.randn(3)),
    "out": lambda to: torch.add(torch.randn(3), torch.randn(3), out=to(torch.empty(3))),
    "resized out": lambda to: torch.add(to(torch.randn(3)), 1, out=torch.empty(0)),
    "in place on the GPU": lambda to: to(torch.randn(3)).mul_(torch.randn(3)),
    "in place on the host": lambda to: torch.randn(3).mul_(to(torch.randn(3))),
    "foreach": lambda to: torch._foreach_add([to(ones(2)), to(ones(3))], [ones(2), ones(3)]),
    "embedding": lambda to: functional.embedding(torch.tensor([1, 0]), to(torch.randn(2, 3))),
    "GPU index of a host tensor": lambda to: torch.randn(3)[to(torch.tensor([2, 0]))],
    "loss": lambda to: functional.cross_entropy(to(torch.randn(2, 3)), torch.tensor([2, 0])),
    "lengths": lambda to: pack_padded_sequence(to(torch.randn(3, 2)), to(torch.tensor([3, 1])))[0],
}

ACCEPTED = {
    "scalar": lambda to: to(torch.randn(3)) * torch.tensor(2.0),
    "indices": lambda to: to(torch.randn(3))[torch.tensor([2, 0])],
    "assignment": lambda to: to(torch.randn(3)).index_put_((torch.tensor([1]),), torch.tensor(5.0)),
    "copy_": lambda to: torch.empty(3).copy_(to(torch.randn(3))),
    "to": lambda to: torch.randn(3).to(to(torch.randn(3))),
    "shape only": lambda to: torch.randn(4).view_as(to(torch.randn(2, 2))),
    "packed": lambda to: pad_packed_sequence(
        pack_padded_sequence(to(torch.randn(3, 2)), torch.tensor([3, 1]))
    ),
}


def judged(case, gpu):
    torch.manual_seed(0)
    expected = case(lambda tensor: tensor)
    torch.manual_seed(0)
    assert_close(case(lambda tensor: tensor.to(gpu)), expected, check_device=False)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_copied_or_refused_by_policy(watch, gpu, case, policy, mode, capsys):
    refuses = policy in ("explicit", "silent_for_int32")
    with watch(policy=policy) as session, mode():
        if refuses:
            with pytest.raises(obsrt.PlacementError, match="at test_placement"):
                judged(MISMATCHES[case], gpu)
        else:
            judged(MISMATCHES[case], gpu)
    assert total(session, "errors") == refuses
    assert bool(total(session, "copies", cause="placement")) != refuses
    assert bool(total(session, "warnings")) == (policy == "warn")
    assert capsys.readouterr().err.count("obsrt: warning") == (policy == "warn")


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("case", ACCEPTED)
def test_a_mix_that_pytorch_accepts_is_left_alone(watch, gpu, case, policy):
    with watch(policy=policy) as session:
        judged(ACCEPTED[case], gpu)
    assert total(session, "warnings") == total(session, "copies", cause="placement") == 0


def test_silent_for_int32_copies_int32(watch, gpu):
    with watch(policy="silent_for_int32") as session:
        result = ones(3, device=gpu) + ones(3, dtype=torch.int32)
    assert result.tolist() == [2, 2, 2]
    assert total(session, "copies", "bytes", cause="placement") == 12


def test_a_refusal_names_the_op_the_devices_the_bytes_and_the_line(watch, gpu):
    layer, batch = nn.Linear(256, 4).to(gpu), ones(2, 256)
    with watch() as session, pytest.raises(RuntimeError) as refusal:
        layer(batch)
    site = line(-1)
    head, where, *rows = str(refusal.value).splitlines()
    assert head == f"aten::linear would run on {gpu}, but argument 'input' is on cpu."
    assert where.startswith(f"  at {site}, in test_") and where.endswith("layer(batch)")
    assert rows[0].split() == f"input cpu float32[2, 256] 2 KiB <- not on {gpu}".split()
    assert rows[1].split() == f"weight {gpu} float32[4, 256] 4 KiB".split()
    assert "to be on the same device" in str(refusal.value)
    assert total(session, "errors", op="aten::linear", src="cpu", dst=gpu, site=site) == 1


def test_another_error_in_a_mixed_call_stays_what_it_is(watch, gpu):
    with watch(policy="silent"), pytest.raises(RuntimeError, match="must match") as error:
        ones(3, device=gpu) + ones(4)
    assert type(error.value) is RuntimeError


def test_between_gpus_the_op_runs_where_most_bytes_are(watch, gpu, second_gpu):
    with watch(policy="silent") as session:
        result = ones(3, device=gpu) + ones(5, 3, device=second_gpu)
    assert result.device == torch.device(second_gpu)
    assert calls(session, op="aten::add", device=second_gpu) == 1


def test_a_write_reaches_the_programs_own_tensors(watch, gpu):
    base, values, indices = torch.zeros(4), torch.empty(0, device=gpu), torch.empty(0).long()
    with watch(policy="silent"):
        base[1:3].add_(ones(2, device=gpu))
        result = torch.sort(torch.tensor([3.0, 1.0]), out=(values, indices))
    assert base.tolist() == [0, 1, 1, 0]
    assert (values.tolist(), indices.tolist()) == ([1, 3], [1, 0])
    assert result[0] is values and result[1] is indices


def test_a_gradient_arrives_on_its_leafs_device(watch, gpu):
    host, device = ones(3, requires_grad=True), torch.full((3,), 2.0, device=gpu).requires_grad_()
    with watch(policy="silent") as session:
        (host * device).sum().backward()
    site = line(-1)
    assert_close(host.grad, torch.full((3,), 2.0))
    assert_close(device.grad, ones(3, device=gpu))
    assert total(session, "copies", src=gpu, dst="cpu", cause="placement", site=site) == 1


def test_autocast_applies_to_a_placed_op(watch, gpu, kind):
    layer = nn.Linear(4, 4).to(gpu)
    with watch(policy="silent"), torch.autocast(kind):
        assert layer(ones(2, 4)).dtype == torch.half


def model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


def train(network, batches):
    optimizer, losses = torch.optim.SGD(network.parameters(), lr=0.1), []
    for batch in batches:
        loss = network(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_a_gpu_model_fed_cpu_batches_fails_under_explicit_and_trains_under_warn(watch, gpu, capsys):
    on_cpu, batches = model(), torch.randn(5, 4, 6)
    on_gpu = copy.deepcopy(on_cpu).to(gpu)
    with watch(), pytest.raises(obsrt.PlacementError):
        train(on_gpu, batches)
    with watch(policy="warn") as session:
        losses = train(on_gpu, batches)
    assert_close(losses, train(on_cpu, batches), rtol=1e-4, atol=1e-6)
    assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)
    site = f"test_placement.py:{train.__code__.co_firstlineno + 3}"
    assert total(session, "warnings", site=site) == 5
    assert capsys.readouterr().err.count(f"at {site}, in train:  loss = network(batch)") == 1


@pytest.mark.filterwarnings("ignore:input's size")
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("affine", [False, True])
def test_running_statistics_left_on_the_host_are_updated(watch, gpu, norm, affine):
    judge, layer = (norm(3, affine=affine, track_running_stats=True) for _ in range(2))
    batch = torch.randn(4, 3, 5)
    judge(batch), judge(batch)
    with watch(policy="silent"):
        on_gpu = batch.to(gpu).requires_grad_()
        (layer(on_gpu) + layer(on_gpu)).sum().backward()
    assert_close(layer.state_dict(), judge.state_dict())


def test_a_plain_attribute_gets_one_warning_and_the_advice_to_register_it(watch, gpu, capsys):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = ones(3)

        def forward(self, batch):
            return batch * self.scale

    layer = Scaled().to(gpu)
    with watch(policy="warn") as session:
        for _ in range(3):
            layer(ones(3, device=gpu))
    log = capsys.readouterr().err
    assert log.count("obsrt: warning") == log.count('self.register_buffer("scale"') == 1
    assert total(session, "warnings") == total(session, "copies", cause="placement") == 3


@pytest.mark.parametrize("policy", ["warn", "silent"])
def test_a_copied_parameter_is_reported_once_even_when_silent(watch, gpu, policy, capsys):
    layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
    with watch(policy=policy):
        for layer in layers * 2:
            layer(ones(3, device=gpu))
    assert capsys.readouterr().err.count("nn.ModuleList") == 1


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "draw",
    [
        lambda gpu, generator: torch.randn(2, device=gpu, generator=generator),
        lambda gpu, generator: torch.multinomial(ones(3, device=gpu), 1, generator=generator),
        lambda gpu, generator: ones(3, device=gpu).uniform_(generator=generator),
    ],
)
def test_a_cpu_generator_is_never_swapped(watch, gpu, policy, draw):
    generator = torch.Generator()
    state = generator.get_state()
    with watch(policy=policy), pytest.raises(obsrt.PlacementError, match="'generator' is on cpu"):
        draw(gpu, generator)
    assert_close(generator.get_state(), state)


def test_a_placed_download_blocks(watch, gpu):
    with watch(policy="silent") as session:
        ones(3).add_(ones(3, device=gpu))
    assert total(session, "syncs", op="aten::add_") == 1


def test_a_policy_block_nests_and_covers_only_its_thread(watch, gpu):
    def mix():
        return ones(2, device=gpu) + ones(2)

    with watch(), ThreadPoolExecutor(1) as pool:
        with obsrt.policy("silent"):
            with obsrt.policy("explicit"), pytest.raises(obsrt.PlacementError):
                mix()
            assert mix().tolist() == [2, 2]
            assert isinstance(pool.submit(mix).exception(), obsrt.PlacementError)
        with pytest.raises(obsrt.PlacementError):
            mix()


def test_the_sessions_policy_covers_worker_threads(watch, gpu):
    with watch(policy="silent"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: ones(2, device=gpu) + ones(2)).result().tolist() == [2, 2]


def test_a_policy_block_covers_its_backward_pass(watch, gpu):
    leaf = ones(2, device=gpu, requires_grad=True)
    leaf.register_hook(lambda gradient: gradient * torch.tensor([2.0, 3.0]))
    with watch(), obsrt.policy("silent"):
        leaf.sum().backward()
    assert leaf.grad.tolist() == [2, 3]


def test_a_misspelled_policy_is_named():
    with pytest.raises(obsrt.ConfigError, match="Did you mean 'silent'"), obsrt.policy("silnt"):
        pass


def is_placed(gpu):
    try:
        return (ones(2, device=gpu) + ones(2)).is_cuda
    except obsrt.PlacementError:
        return False


def together(*coroutines):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*coroutines), 30)

    return asyncio.run(gather())


def test_a_policy_belongs_to_its_task(watch, gpu):
    async def check():
        await asyncio.sleep(0)
        return is_placed(gpu)

    async def in_a_block():
        with obsrt.policy("silent"):
            return await check()

    async def with_a_child():
        with obsrt.policy("silent"):
            child = asyncio.create_task(check())
        return await child

    decorated = obsrt.policy("silent")(check)
    with watch():
        tasks = in_a_block(), in_a_block(), check(), decorated(), decorated(), with_a_child()
        assert together(*tasks) == [True, True, False, True, True, True]
        assert not is_placed(gpu)


def test_a_backward_pass_has_the_policy_of_the_task_that_started_it(watch, gpu):
    async def backward(policy):
        x, placed = ones(2, device=gpu, requires_grad=True), []
        x.register_hook(lambda _: placed.append(is_placed(gpu)))
        with obsrt.policy(policy):
            await asyncio.sleep(0)
            x.sum().backward()
        x.sum().backward()
        return placed

    with watch():
        assert together(backward("silent"), backward("explicit")) == [[True, False], [False, False]]


def test_generators_end_their_policies_in_any_order_and_on_any_thread(watch, gpu):
    def batches():
        with obsrt.policy("silent"):
            yield

    with watch(), ThreadPoolExecutor(1) as pool:
        first, second = batches(), batches()
        next(first), next(second), first.close()
        assert is_placed(gpu)
        pool.submit(second.close).result(30)
        assert not is_placed(gpu)


def test_a_contexts_scopes_executors_and_policy_belong_to_their_task(gpu):
    context, executor = obsrt.Context(), obsrt.Executor()

    async def look():
        await asyncio.sleep(0)
        (out,) = context.execute("aten::neg", ones(1))
        return out.tensor().is_cuda, context.executor, context.policy

    async def in_blocks():
        with context.device(gpu), context.using(executor), context.thread_policy("warn"):
            return await look()

    assert together(in_blocks(), look(), context.device(gpu)(look)()) == [
        (True, executor, "warn"),
        (False, None, "silent"),
        (True, None, "silent"),
    ]


def test_a_tape_is_not_nested_in_another_tasks():
    async def slope(pauses):
        x = ones(1)
        with obsrt.GradientTape() as tape:
            tape.watch(x)
            y = x * x
            if pauses:
                await asyncio.sleep(0)
        return tape.gradient(y, x).requires_grad

    assert together(slope(True), slope(False)) == [False, False]
