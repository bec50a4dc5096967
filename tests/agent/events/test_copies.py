import pytest
import torch
from counts import line, sample, total
from torch.utils.flop_counter import FlopCounterMode

from obsrt.record.keys import MAX_SITE_ROWS, Route


@pytest.mark.parametrize("dtype", [torch.bool, torch.half, torch.float32, torch.complex128])
def test_copied_bytes_equal_the_tensors_sizes(watch, gpu, dtype):
    tensor = torch.ones(3, 50, dtype=dtype)
    with watch() as session:
        uploaded = tensor.to(gpu)
        uploaded[:, ::2].cpu()
    scrape = session.scrape()
    up, down = {"src": "cpu", "dst": gpu}, {"src": gpu, "dst": "cpu"}
    assert sample(scrape, "obsrt_copy_bytes_total", cause="explicit", **up) == tensor.nbytes
    assert sample(scrape, "obsrt_copy_bytes_total", cause="explicit", **down) == tensor.nbytes / 2
    assert sample(scrape, "obsrt_copies_total") == 2
    assert sample(scrape, "obsrt_copy_duration_seconds_count", **up) == 1


def test_a_copy_within_a_device_is_not_counted(watch, gpu):
    tensor = torch.ones(4, device=gpu)
    with watch() as session:
        tensor.to(gpu).clone().half().copy_(tensor)
        torch.ones(4).cpu().double()
    assert session.snapshot().copies == {}


def test_a_copy_between_gpus_is_no_sync(watch, gpu, second_gpu):
    tensor = torch.ones(4, device=gpu)
    with watch() as session:
        tensor.to(second_gpu)
    assert total(session, "copies", "bytes", src=gpu, dst=second_gpu, site=line(-1)) == 16
    assert session.snapshot().syncs == {}


def test_a_cpu_mask_is_an_implicit_copy_and_no_warning(watch, gpu):
    tensor, mask = torch.arange(4, device=gpu), torch.tensor([True, False, True, False])
    with watch(policy="warn") as session:
        tensor[mask]
    assert total(session, "copies", cause="implicit", site=line(-1)) == 1
    assert total(session, "copies") == 1
    assert session.snapshot().warnings == {}


def test_a_literal_after_a_long_op_is_a_copy_and_a_sync_and_the_wait_is_no_copy_time(watch, gpu):
    with watch() as session:
        torch.get_device_module(gpu)._sleep(1_000_000_000)
        torch.tensor([1, 2], device=gpu)
    site = line(-1)
    assert total(session, "copies", "bytes", site=site) == 16
    assert total(session, "syncs", site=site, device=gpu) == 1
    copying = session.snapshot().copy_durations[Route("cpu", gpu)].seconds
    assert copying < total(session, "syncs", "seconds")


@pytest.mark.parametrize("steps_on_gpu", [False, True])
def test_adam_syncs_only_once_its_step_counters_are_on_the_device(watch, gpu, steps_on_gpu):
    parameters = [torch.ones(2, device=gpu, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.Adam(parameters, foreach=False)
    sum(parameters).sum().backward()
    optimizer.step()
    if steps_on_gpu:
        for state in optimizer.state.values():
            state["step"] = state["step"].to(gpu)
    with watch() as session:
        for _ in range(4):
            optimizer.step()
    assert total(session, "syncs", site=line(-1)) == total(session, "syncs") == 12 * steps_on_gpu


def test_lines_past_the_cap_fold_into_other_and_still_count(watch, gpu):
    program = "tensor.to(gpu)\n" * (MAX_SITE_ROWS + 5)
    with watch() as session:
        exec(compile(program, "many.py", "exec"), {"tensor": torch.ones(1), "gpu": gpu})
    scrape = session.scrape()
    assert sample(scrape, "obsrt_site_copies_total", site="other") == 5
    assert sample(scrape, "obsrt_copies_total") == MAX_SITE_ROWS + 5
    assert sample(scrape, "obsrt_folded_events_total") == 10  # each upload is a sync as well


def test_a_copy_under_a_dispatch_mode_is_counted_once(watch, gpu):
    with watch() as session, FlopCounterMode(display=False):
        torch.ones(4).to(gpu).to("cuda").double().cpu()
    assert (total(session, "copies", "bytes"), total(session, "syncs")) == (16 + 32, 2)


def test_a_converting_upload_starts_before_the_device_is_drained(watch, gpu, kind):
    if kind != "cuda":
        pytest.skip("needs a GPU")
    x = torch.ones(2**20)

    def calls_up_to_the_copy():
        with torch.profiler.profile() as profile:
            torch.cuda._sleep(200_000_000)
            x.to(gpu, torch.bfloat16)
        names = [each.name for each in sorted(profile.events(), key=lambda x: x.time_range.start)]
        return names[: names.index("cudaMemcpyAsync")]

    with watch() as session:
        assert not [name for name in calls_up_to_the_copy() if "Synchronize" in name]
    copying = session.snapshot().copy_durations[Route("cpu", gpu)].seconds
    assert copying < total(session, "syncs", "seconds", op="aten::to")
