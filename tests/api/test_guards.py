import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from counts import line, total
from processes import run, script, succeed

import obsrt


@pytest.fixture
def x(gpu):
    return torch.ones((), device=gpu)


def test_a_guard_raises_with_every_line_at_fault(watch, x, gpu):
    with watch(), pytest.raises(obsrt.GuardError) as breach, obsrt.guard(copies=0, syncs=0):
        for _ in range(2):
            x.item()
        x.cpu()
    text = str(breach.value)
    assert f"2 x sync with {gpu} in aten::item\n    at {line(-3)}," in text
    assert f"1 x copy from {gpu} to cpu (explicit)\n    at {line(-3)}," in text
    assert text.startswith("copies: 1, where the guard allows 0; syncs: 3,")


def test_a_guard_needs_no_session_and_leaves_none(x):
    with pytest.raises(AssertionError), obsrt.guard():
        x.item()
    assert obsrt.current_session() is None


def test_a_limit_holds_up_to_its_number_and_one_left_out_is_not_checked(x):
    with obsrt.guard(syncs=1):
        x.cpu()
    with pytest.raises(obsrt.GuardError, match="syncs: 2"), obsrt.guard(syncs=1):
        x.cpu(), x.item()


def test_a_guard_covers_its_own_thread_and_its_backward_pass(x):
    with ThreadPoolExecutor(1) as pool, obsrt.guard():
        pool.submit(x.item).result()
    leaf = x.clone().requires_grad_()
    leaf.register_hook(lambda gradient: gradient * gradient.item())
    with pytest.raises(obsrt.GuardError, match=line(-1)), obsrt.guard():
        (leaf * 2).backward()


@pytest.mark.parametrize("syncing_steps", [2, 3])
@pytest.mark.parametrize("style", ["optimizer", "marked", "entered again"])
def test_warm_up_steps_are_skipped(x, style, syncing_steps):
    optimizer, guard = torch.optim.SGD([x.clone().requires_grad_()]), obsrt.guard(warmup=2)

    def work(step):
        if step < syncing_steps:
            x.item()
        if style == "optimizer":
            optimizer.step()

    def train():
        body = {"optimizer": work, "marked": obsrt.step()(work), "entered again": guard(work)}
        for step in range(5):
            body[style](step)

    run_guarded = train if style == "entered again" else guard(train)
    if syncing_steps == 2:
        run_guarded()
    else:
        with pytest.raises(obsrt.GuardError, match="syncs: 1,"):
            run_guarded()


def test_a_marked_region_or_line_is_let_through_and_still_counted(watch, x):
    with watch() as session, obsrt.guard():
        with obsrt.allow():
            x.item()
        x.cpu()  # obsrt: allow
    assert total(session, "syncs") == 2


def test_guards_nest(x):
    with pytest.raises(obsrt.GuardError, match="allows 0"), obsrt.guard(), obsrt.guard(syncs=5):
        x.item()


def test_the_blocks_own_error_is_not_hidden(x):
    with pytest.raises(ZeroDivisionError), obsrt.guard():
        x.item() / 0


def test_a_bad_limit_is_named():
    with pytest.raises(obsrt.ConfigError, match="syncs cannot be -1"):
        obsrt.guard(syncs=-1)


PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--strict-markers"]


def test_the_plugin_gives_a_marker_a_fixture_and_gpus(tmp_path):
    script(tmp_path, "import torch; assert torch.cuda.device_count() == 3", "conftest.py")
    source = """
        import pytest, torch

        @pytest.fixture
        def x():
            return torch.ones(()).cuda()

        @pytest.mark.obsrt_guard(copies=0, syncs=0)
        def test_clean(x):
            x + 1

        @pytest.mark.obsrt_guard
        def test_marked(x):
            x.item()

        def test_part(x, obsrt_guard):
            x.cpu()
            with obsrt_guard(syncs=0):
                x.tolist()
    """
    script(tmp_path, source, "test_it.py")
    output = run(*PYTEST, "--simulate-gpus", "3", cwd=tmp_path).stdout
    assert "2 failed, 1 passed" in output
    assert "at test_it.py:13, in test_marked" in output and "at test_it.py:18" in output
    assert "at test_it.py:16" not in output


def unchecked(directory, source, *options):
    """The lines of the plugin's section of the summary."""
    script(directory, source, "test_it.py")
    output = succeed(*PYTEST, *options, cwd=directory, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    return output.partition("obsrt guards that checked nothing")[2].splitlines()[1:-1]


@pytest.mark.parametrize("options", [[], ["-n1", "--disable-warnings", "-Werror::UserWarning"]])
def test_the_summary_names_each_test_whose_guard_had_no_gpu(tmp_path, options):
    source = """
        import obsrt, pytest

        @pytest.fixture
        def guarded():
            with obsrt.guard():
                yield

        @pytest.mark.obsrt_guard
        def test_marked(): pass

        def test_unguarded(): pass

        def test_by_a_fixture(guarded): pass
    """
    assert unchecked(tmp_path, source, *options) == [
        "A guard has no GPU to watch, so it cannot fail. Use --simulate-gpus 1.",
        "  test_it.py::test_by_a_fixture",
        "  test_it.py::test_marked",
    ]


def test_the_summary_names_each_test_whose_guard_never_left_its_warm_up(tmp_path):
    source = """
        import obsrt, pytest

        @pytest.mark.obsrt_guard(warmup=2)
        @pytest.mark.parametrize("steps", [0, 2, 3])
        def test_steps(steps):
            for _ in range(steps):
                with obsrt.step(): pass

        @pytest.mark.parametrize("entries", [2, 3])
        def test_entries(entries):
            guard = obsrt.guard(warmup=2)
            for _ in range(entries):
                with guard: pass

        @pytest.mark.obsrt_guard
        def test_no_warm_up(): pass
    """
    reason, *tests = unchecked(tmp_path, source, "--simulate-gpus=1")
    assert "ended inside its warm-up" in reason
    names = ["test_entries[2]", "test_steps[0]", "test_steps[2]"]
    assert tests == [f"  test_it.py::{name}" for name in names]


@pytest.mark.parametrize(("simulated", "notices"), [("0", 1), ("1", 0)])
def test_a_programs_guards_say_once_that_they_have_no_gpu(tmp_path, simulated, notices):
    program = script(tmp_path, "import obsrt\nfor _ in 'ab':\n    with obsrt.guard(): pass")
    env = {"CUDA_VISIBLE_DEVICES": "", "OBSRT_SIMULATE_GPUS": simulated}
    assert succeed(sys.executable, program, env=env).stderr.count("cannot fail") == notices


def test_the_unused_plugin_imports_nothing_heavy(tmp_path):
    source = """
        import sys

        def test_modules():
            assert "obsrt.testing" in sys.modules
            assert not {"torch", "obsrt.api", "prometheus_client", "yaml"} & set(sys.modules)
    """
    script(tmp_path, source, "test_it.py")
    assert "1 passed" in succeed(*PYTEST, cwd=tmp_path).stdout


def together(*coroutines):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*coroutines, return_exceptions=True), 30)

    return asyncio.run(gather())


def test_a_guard_on_a_coroutine_hears_its_own_task_alone(watch, x):
    @obsrt.guard()
    async def request(syncs):
        await asyncio.sleep(0)
        for _ in range(syncs):
            x.item()
        await asyncio.sleep(0)

    with watch():
        twice, never, once = together(request(2), request(0), request(1))
    assert never is None and "syncs: 2," in str(twice) and "syncs: 1," in str(once)


def test_allow_lets_its_own_task_through_and_no_other(watch, x):
    @obsrt.allow()
    async def log():
        await asyncio.sleep(0)
        x.item()
        x.item()

    async def other():
        x.item()

    with watch(), pytest.raises(obsrt.GuardError, match="syncs: 1,"), obsrt.guard(syncs=0):
        assert together(log(), other()) == [None, None]
