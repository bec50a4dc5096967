import sys
import warnings

import pytest
import torch
from counts import line, sample, total
from torch.utils.data import DataLoader

# Each takes a tensor of positive floats on the GPU.
SYNCS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "float": lambda x: float(x[0]),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 1),
    "mask": lambda x: x[x > 1],
    "masked_select": lambda x: x.masked_select(x > 1),
    "unique": lambda x: x.unique(),
    "unique_consecutive": lambda x: x.unique_consecutive(),
    "equal": lambda x: torch.equal(x, x + 1),
    "allclose": lambda x: torch.allclose(x, x),
    "bincount": lambda x: x.long().bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "slice bound": lambda x: x[: x[0].long()],
    "upload": lambda x: torch.ones(2).to(x.device),
    "list index": lambda x: x[[0, 1]],
    "inverse": lambda x: x.diag().inverse(),
    "svd": lambda x: torch.linalg.svd(x.diag()),
    "print": lambda x: str(x),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}
UNSEEN_BY_DEBUG_MODE = {
    "device": lambda x: torch.cuda.synchronize(),
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "generic event": lambda x: torch.accelerator.current_stream().record_event().synchronize(),
}
NO_SYNCS = {
    "arithmetic": lambda x: (x * 2).sum(),
    "shape": lambda x: len(x),
    "host item": lambda x: torch.ones(()).item(),
    "pinned upload": lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True),
    "masked fill": lambda x: x.masked_fill(x > 1, 0),
    "masked assignment": lambda x: x.__setitem__(x > 9, 0),
    "host mask": lambda x: x[torch.ones(3) > 0],
    "sized repeat": lambda x: x.repeat_interleave(x.long(), output_size=6),
}
WAITING = {**SYNCS, **UNSEEN_BY_DEBUG_MODE}


@pytest.fixture
def x(gpu):
    return torch.tensor([1.0, 2.0, 3.0], device=gpu)


@pytest.mark.parametrize("name", WAITING)
def test_a_sync_is_counted_at_its_line(watch, gpu, x, name):
    with watch() as session:
        WAITING[name](x)
    site = f"test_syncs.py:{WAITING[name].__code__.co_firstlineno}"
    counted = total(session, "syncs", site=site, device=gpu)
    assert counted == total(session, "syncs") >= 1
    assert counted == (2 if name in ("bincount", "repeat_interleave") else 1) or name == "print"


@pytest.mark.parametrize("name", NO_SYNCS)
def test_what_does_not_wait_is_no_sync(watch, x, name):
    with watch() as session:
        NO_SYNCS[name](x)
    assert session.snapshot().syncs == {}


@pytest.mark.parametrize("name", ["item", "cpu", "mask", "device", "event"])
def test_the_wait_is_timed(watch, x, name):
    with watch() as session:
        done = torch.cuda.Event()
        torch.cuda._sleep(100_000_000)
        done.record()
        WAITING[name](x)
        assert done.query()
    assert sample(session.scrape(), "obsrt_sync_wait_seconds_total") > 0


def test_obsrt_sees_every_sync_that_cudas_debug_mode_sees(watch, kind, x):
    if kind != "cuda":
        pytest.skip("needs a GPU")
    for name, case in {**SYNCS, **NO_SYNCS}.items():
        with watch() as session, warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            case(x)
            torch.cuda.set_sync_debug_mode("default")
        if any("synchronizing CUDA operation" in str(warning.message) for warning in seen):
            assert total(session, "syncs"), name


@pytest.mark.parametrize("workers", [0, 1])
def test_waiting_for_a_loader_is_counted_at_the_loop(watch, workers):
    with watch() as session:
        assert sample(session.scrape(), "obsrt_data_wait_seconds_total") is None
        for _ in DataLoader(range(3), num_workers=workers):
            pass
    ((site, waits),) = session.snapshot().data_waits.items()
    assert (site.label, waits.calls) == (line(-3), 5)  # the start, three batches and the end
    assert sample(session.scrape(), "obsrt_data_wait_seconds_total") == waits.seconds


def test_a_loader_inside_a_loader_is_not_counted_again(watch):
    with watch() as session:
        list(DataLoader([0], collate_fn=lambda _: list(DataLoader(range(5)))))
    assert [row.calls for row in session.snapshot().data_waits.values()] == [3]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps the frame")
def test_a_loaders_error_has_no_frame_of_obsrts(watch):
    with watch(), pytest.raises(ZeroDivisionError) as error:
        next(iter(DataLoader([0], collate_fn=lambda _: 1 / 0)))
    assert not any("obsrt/agent/hooks" in str(entry.path) for entry in error.traceback)
