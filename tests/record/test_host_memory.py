import os

import pytest
import torch
from counts import sample

from obsrt.record.host_memory import host_memory

GIB = 2**30
VERSION_1 = "memory.limit_in_bytes", "total_cache 999\ntotal_rss 700\ntotal_shmem 30\n"
VERSION_2 = "memory.max", "anon 700\nfile 999\nshmem 30\n"


@pytest.mark.parametrize(
    ("membership", "limits", "files"),
    [
        ("0::/", {"": GIB}, VERSION_2),
        ("0::/slurm/job/task", {"slurm/job/task": "max", "slurm/job": GIB}, VERSION_2),
        ("0::/pods/pod", {"pods/pod": 2 * GIB, "pods": GIB}, VERSION_2),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory": GIB}, VERSION_1),
        ("4:memory:/job", {"memory/job": GIB, "memory": 2**63 - 4096}, VERSION_1),
    ],
    ids=["container", "slurm", "nested", "container, version 1", "slurm, version 1"],
)
def test_the_hosts_total_is_the_tightest_cgroups_limit(tmp_path, membership, limits, files):
    (tmp_path / "proc/1").mkdir(parents=True)
    (tmp_path / "proc/1/cgroup").write_text(membership + "\n")
    (tmp_path / "proc/1/status").write_text("VmHWM:\t   9 kB\nVmRSS:\t   2 kB\n")
    for name, limit in limits.items():
        (group := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        (group / files[0]).write_text(f"{limit}\n")
        (group / "memory.stat").write_text(files[1] if limit == GIB else "")
    readings = {key.state: value for key, value in host_memory(1, tmp_path)}
    assert readings == {"resident": 2048, "peak": 9216, "cgroup": 730, "total": GIB}


def test_this_process_is_within_its_limit():
    readings = {key.state: value for key, value in host_memory(os.getpid())}
    assert 0 < readings["resident"] <= readings["peak"] < readings["total"]


def test_a_peak_between_two_scrapes_is_exported_and_outlasts_the_programs_reset(watch, gpu):
    def memory(state):
        return sample(session.scrape(), "obsrt_device_memory_bytes", device=gpu, state=state)

    torch.empty(1, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    with watch() as session:
        torch.empty(2**24, device=gpu)
        assert memory("peak") - memory("allocated") >= 2**26
        assert torch.cuda.max_memory_allocated() == memory("peak")
        torch.cuda.reset_peak_memory_stats()
        assert memory("peak") - memory("allocated") >= 2**26
