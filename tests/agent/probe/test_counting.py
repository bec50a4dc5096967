import _thread
import asyncio
import contextlib
import gc
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import greenlet
import pytest
import torch
from counts import calls, sample
from torch import nn

import obsrt
from obsrt.agent.hooks.running_threads import call_on_other_threads
from obsrt.record.keys import OpKey

ONES = torch.ones(4)


def add(times=1):
    for _ in range(times):
        torch.add(ONES, ONES)


def test_no_work_counts_nothing(watch):
    with watch() as session:
        assert session.snapshot().ops == {}


def test_a_thousand_adds_on_each_of_four_threads_count_exactly(watch):
    with watch() as session:
        threads = [threading.Thread(target=add, args=(1000,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sample(session.scrape(), "obsrt_op_duration_seconds_count", op="aten::add") == 4000
    assert calls(session) == 4000


def test_a_thread_that_is_already_running_is_counted(watch):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add).result()
        with watch() as session:
            pool.submit(add, 7).result()
    assert calls(session) == 7


def test_a_finalizer_may_run_as_a_running_thread_is_reached():
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            len("")

    def collect():
        while not done.is_set():
            Cycle(), (lambda: len(""))()

    done, reached, thresholds = threading.Event(), [], gc.get_threshold()
    (thread := threading.Thread(target=collect)).start()
    try:
        gc.set_threshold(1, 10**6, 10**6)
        for _ in range(300):
            call_on_other_threads(lambda: reached.append(threading.current_thread()))
            time.sleep(0.001)
    finally:
        gc.set_threshold(*thresholds), done.set(), thread.join(60)
    assert thread in reached


def test_a_low_level_thread_is_counted(watch):
    done = queue.SimpleQueue()
    with watch() as session:
        _thread.start_new_thread(lambda: done.put(add(3)), ())
        done.get()
    assert calls(session) == 3


def test_a_stopped_session_counts_no_more_and_a_new_one_starts_at_zero(watch):
    with watch() as first:
        add(2)
    add(5)
    with watch() as second:
        add(3)
    assert (calls(first), calls(second)) == (2, 3)


def test_stopping_while_other_threads_run_ops_harms_none(watch):
    watch().stop()
    done = threading.Event()

    def work():
        while not done.is_set():
            assert torch.add(ONES, ONES).tolist() == [2] * 4

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work) for _ in range(3)]
        for _ in range(20):
            watch().stop()
        done.set()
    assert [job.result() for job in jobs] == [None] * 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_op_is_the_one_that_the_program_called(watch, mode):
    layer = nn.Linear(4, 4)
    with watch() as session, mode():
        layer(ONES)
    assert list(session.snapshot().ops) == [OpKey("aten::linear", "cpu")]


def test_backward_ops_are_counted_on_their_device(watch, gpu):
    leaf = torch.ones(4, device=gpu, requires_grad=True)
    with watch() as session:
        leaf.tanh().sum().backward()
    assert calls(session, op="aten::tanh_backward", device=gpu) == 1


def test_a_factory_counts_on_the_device_that_it_fills(watch, kind, gpu):
    with watch() as session:
        torch.zeros(2, device=kind)
    assert list(session.snapshot().ops) == [OpKey("aten::zeros", gpu)]


def test_a_failed_op_is_counted_and_keeps_its_exception(watch):
    with pytest.raises(IndexError) as bare:
        ONES.select(0, 9)
    with watch() as session:
        with pytest.raises(IndexError) as watched:
            ONES.select(0, 9)
        add()
    assert str(watched.value) == str(bare.value)
    assert session.snapshot().op_errors == {OpKey("aten::select", "cpu"): 1}
    assert calls(session, op="aten::add") == 1


def test_a_custom_op_is_counted_once_and_not_its_parts(watch, probe):
    with watch() as session:

        @torch.library.custom_op(f"counting_{probe}::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x + x

        assert twice(ONES).tolist() == [2] * 4
    assert calls(session, op=f"counting_{probe}::twice") == 1
    assert calls(session, op="aten::add") == 0


def test_each_duration_lands_in_its_configured_bucket(watch, gpu):
    if not gpu.startswith("sim"):
        torch.cuda._sleep(1)  # its first launch is slow
    value = torch.ones((), device=gpu)
    with watch(buckets=[1e-3, 1e3]) as session:
        torch.get_device_module(gpu)._sleep(300_000_000)
        value.item()
    assert session.snapshot().ops[OpKey("aten::item", gpu)].counts == (0, 1, 0)


def train(optimizers, steps):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.step()


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))])


@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_step_runs_from_one_optimizer_step_to_the_next(watch, optimizers):
    with watch() as session:
        train([sgd() for _ in range(optimizers)], steps=5)
    assert session.snapshot().steps.count == 4


def test_marked_steps_replace_the_optimizers(watch):
    optimizer = sgd()
    with watch() as session:
        for _ in range(3):
            with contextlib.suppress(ValueError), obsrt.step():
                train([optimizer], steps=2)
                raise ValueError
    assert session.snapshot().steps.count == 3


def test_a_second_session_is_refused(watch):
    with watch() as session:
        with pytest.raises(obsrt.ObsrtError, match="already running"):
            watch()
        assert obsrt.current_session() is session


def test_a_step_that_decorates_a_coroutine_lasts_until_it_returns(watch):
    @obsrt.step()
    async def serve():
        await asyncio.sleep(0.05)

    with watch() as session:
        asyncio.run(serve())
    steps = session.snapshot().steps
    assert steps.count == 1 and steps.seconds >= 0.05


def test_a_new_optimizer_for_each_step_ends_each_step(watch):
    with watch() as session:
        kept = []
        for step in range(100):
            train([optimizer := sgd()], steps=1)
            kept += [optimizer] * (step % 3 == 0)  # so that only some addresses come again
    assert session.snapshot().steps.count == 99


def test_a_bare_step_ends_one_step_and_begins_the_next(watch):
    with watch() as session:
        for _ in range(5):
            add()
            obsrt.step()
    assert session.snapshot().steps.count == 4


def test_a_bare_step_after_an_optimizers_is_not_a_second_one(watch):
    optimizer = sgd()
    with watch() as session:
        for _ in range(5):
            optimizer.step()
            obsrt.step()
    assert session.snapshot().steps.count == 4


def test_a_greenlet_that_is_suspended_in_an_op_hides_no_others_ops(watch):
    main, x = greenlet.getcurrent(), torch.ones(2, requires_grad=True)

    def suspend():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: main.switch(), lambda x: x):
            x.exp()

    with watch() as session:
        (other := greenlet.greenlet(suspend)).switch()
        add(10)
        other.switch()
        add(5)
    assert (calls(session, op="aten::add"), calls(session, op="aten::exp")) == (15, 1)


def test_a_session_that_starts_in_inference_mode_counts_after_it(watch):
    with torch.inference_mode():
        session = watch()
        add()
    add(2)
    assert calls(session, op="aten::add") == 3
