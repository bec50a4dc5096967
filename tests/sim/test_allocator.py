"""CUDA's caching allocator. The tests that run in this process hold on real GPUs too."""

import gc
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import OBSRT, script, succeed

MIB = 2**20


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def grown(gpu):
    """Reads how much a statistic has grown, on a stream whose cache starts empty."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()

    def grown(name, pool="all", measure="current"):
        now = torch.cuda.memory_stats()[f"{name}.{pool}.{measure}"]
        return now - before.get(f"{name}.{pool}.current", 0)

    with torch.cuda.stream(torch.cuda.Stream()):
        yield grown


@pytest.mark.parametrize(
    ("size", "pool", "allocated", "reserved"),
    [
        (0, "small_pool", 0, 0),
        (1, "small_pool", 512, 2 * MIB),
        (513, "small_pool", 1024, 2 * MIB),
        (MIB, "small_pool", MIB, 2 * MIB),
        (MIB + 1, "large_pool", MIB + 512, 20 * MIB),
        (10 * MIB - 512, "large_pool", 10 * MIB - 512, 20 * MIB),
        (10 * MIB, "large_pool", 10 * MIB, 10 * MIB),
        (11 * MIB - 512, "large_pool", 11 * MIB - 512, 12 * MIB),
        (11 * MIB, "large_pool", 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_a_request_is_rounded_and_given_a_segment(grown, size, pool, allocated, reserved):
    kept = take(size)
    for each in ("all", pool):
        figures = [grown(f"{name}_bytes", each) for name in ("requested", "allocated", "reserved")]
        assert figures == [kept.nbytes, allocated, reserved]
    assert grown("inactive_split_bytes") == reserved - allocated


def test_freed_memory_stays_reserved_until_the_cache_is_emptied(grown):
    take(30 * MIB)
    assert (grown("allocated_bytes"), grown("reserved_bytes")) == (0, 30 * MIB)
    kept = take(2 * MIB)
    torch.cuda.empty_cache()
    assert grown("reserved_bytes") == 30 * MIB  # one tensor pins its whole segment
    del kept
    torch.cuda.empty_cache()
    assert grown("reserved_bytes") == grown("segment") == 0
    assert grown("reserved_bytes", measure="peak") == 30 * MIB


def test_only_free_neighbours_merge(grown):
    quarters = dict(enumerate(take(5 * MIB) for _ in range(4)))
    del quarters[0], quarters[2]
    take(8 * MIB)
    assert (grown("segment"), grown("inactive_split")) == (2, 2)
    torch.cuda.empty_cache()
    del quarters[1]
    take(15 * MIB)
    assert (grown("segment"), grown("inactive_split")) == (1, 1)


def test_the_smallest_free_block_that_fits_is_used(grown):
    blocks = [take(size * MIB) for size in (40, 12, 24)]
    blocks = blocks[:0]
    blocks.append(take(20 * MIB))
    torch.cuda.empty_cache()
    assert grown("reserved_bytes") == 24 * MIB


def test_a_stream_does_not_use_anothers_cache(grown):
    take(12 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        take(12 * MIB)
    assert grown("reserved_bytes") == 24 * MIB


def test_threads_leave_the_books_balanced(grown):
    stream = torch.cuda.current_stream()

    def churn(seed):
        sizes, kept = random.Random(seed), {}
        with torch.cuda.stream(stream):
            for _ in range(1000):
                kept[sizes.randrange(16)] = take(int(2 ** sizes.uniform(0, 24)))

    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(churn, range(4), timeout=120))) == 4
    torch.cuda.empty_cache()
    names = ("allocated_bytes", "requested_bytes", "reserved_bytes", "inactive_split", "segment")
    assert [grown(name) for name in names] == [0] * len(names)


PRELUDE = """
import json, os, random, threading, torch
MIB, seen = 2**20, {}
def take(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")
def error_of(mib):
    try:
        take(mib)
    except torch.OutOfMemoryError as error:
        return str(error)
def reserved():
    return torch.cuda.memory_reserved() / MIB
"""


def seen_with_64_mib(directory, source, **env):
    program = script(directory, f"{PRELUDE}{source}print(json.dumps(seen))")
    options = "--port=off", "--simulate-gpus=1", "--simulate-memory=64MiB"
    return json.loads(succeed(*OBSRT, "run", *options, program, env=env, timeout=300).stdout)


def test_a_full_gpu_releases_its_cache_and_then_fails_with_cudas_figures(tmp_path):
    source = """
take(30)
take(40)
seen["retried"] = reserved(), torch.cuda.memory_stats()["num_alloc_retries"]
kept = take(4)
seen["free"] = torch.cuda.mem_get_info()[0] / MIB
seen["fragmented"] = error_of(37)
del kept
torch.cuda.set_per_process_memory_fraction(0.25)
seen["limited"] = error_of(41)
seen["failures"] = torch.cuda.memory_stats()["num_ooms"]

torch.cuda.set_per_process_memory_fraction(1.0)
done, inherited, seen["children"] = threading.Event(), [take(1)], []
def churn():
    while not done.is_set():
        take(0.1)
threading.Thread(target=churn, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        import signal
        signal.alarm(60)
        inherited.clear()
        os._exit(0)
    seen["children"].append(os.waitpid(child, 0)[1])
done.set()
"""
    seen = seen_with_64_mib(tmp_path, source)
    assert (seen["retried"], seen["free"], seen["failures"]) == ([40, 1], 24, 2)
    assert seen["fragmented"].startswith(
        "CUDA out of memory. Tried to allocate 38.00 MiB. GPU 0 has a total capacity of 64.00 MiB "
        "of which 24.00 MiB is free. Of the allocated memory 4.00 MiB is allocated by PyTorch, "
        "and 36.00 MiB is reserved by PyTorch but unallocated."
    )
    assert "64.00 MiB is free. 16.00 MiB allowed; " in seen["limited"]
    assert seen["children"] == [0] * 10


def test_an_expandable_segment_grows_and_shrinks_by_pages(tmp_path):
    source = """
take(30)
kept = take(4)
seen["steps"] = [reserved(), error_of(55), reserved()]
torch.cuda.empty_cache()
seen["steps"].append(reserved())
sizes, kept = random.Random(0), {}
for step in range(3000):
    try:
        kept[sizes.randrange(12)] = take(2 ** sizes.uniform(-8, 4.5))
    except torch.OutOfMemoryError:
        kept.popitem()
    assert torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() <= 64 * MIB
kept.clear()
torch.cuda.empty_cache()
seen["steps"].append(reserved())
"""
    seen = seen_with_64_mib(tmp_path, source, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert seen["steps"] == [40, None, 60, 20, 0]


def test_a_block_past_the_largest_split_size_stays_whole(tmp_path):
    source = """
take(30)
kept = take(4)
seen["steps"] = [reserved(), error_of(37), reserved()]
"""
    seen = seen_with_64_mib(tmp_path, source, PYTORCH_ALLOC_CONF="max_split_size_mb:24")
    assert seen["steps"] == [50, None, 58]
