"""Real processes are killed here, while the kernel's count of its kills is a file of the test's."""

import os
import signal
import subprocess

import pytest

from obsrt.hub.collect.oom_kills import OomKills
from obsrt.hub.collect.processes import Processes
from obsrt.hub.link.launchers import RankInfo

MIB = 2**20


@pytest.fixture
def host(tmp_path):
    """Two ranks, of 100 and 900 MiB, in a cgroup of 1 GiB where the kernel has killed before."""
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (group / "memory.max").write_text(f"{1024 * MIB}\n")
    (group / "memory.stat").write_text("anon 0\n")
    (group / "memory.events").write_text("oom 9\noom_kill 3\n")
    ranks = [subprocess.Popen(["sleep", "600"]) for _ in range(2)]
    for pid, size in zip([os.getpid(), *(each.pid for each in ranks)], [1, 100, 900], strict=True):
        (folder := tmp_path / f"proc/{pid}").mkdir(parents=True)
        (folder / "cgroup").write_text("0::/\n")
        (folder / "status").write_text(f"VmHWM: {size * 1024} kB\nVmRSS: {size * 1024} kB\n")
    processes = Processes()
    processes.oom_kills = OomKills(tmp_path)
    for rank, each in enumerate(ranks):
        processes.hear(each.pid, 0, RankInfo(str(rank), str(rank), "run"), None)
    processes.bury_the_dead()
    yield processes, ranks, lambda: (group / "memory.events").write_text("oom 9\noom_kill 4\n")
    for each in ranks:
        each.kill(), each.wait(60)


def end(*ranks, by=signal.SIGKILL):
    """They are left unreaped, as by a parent that has yet to notice."""
    for each in ranks:
        each.send_signal(by)
        os.waitid(os.P_PID, each.pid, os.WEXITED | os.WNOWAIT)


def victims(processes):
    processes.bury_the_dead()
    parts = processes.by_rank().items()
    return {rank: key for rank, part in parts for table, key in part.rows if table == "oom_kills"}


def test_the_largest_of_those_that_are_killed_is_the_victim(host):
    processes, ranks, count_a_kill = host
    count_a_kill()
    end(*ranks)
    assert victims(processes) == {"1": ("cpu", 900 * MIB, 1024 * MIB)}


def test_a_victim_is_known_after_its_parent_has_reaped_it(host):
    processes, ranks, count_a_kill = host
    count_a_kill()
    ranks[1].kill(), ranks[1].wait(60)
    assert list(victims(processes)) == ["1"]


def test_a_process_that_said_it_was_ending_is_no_victim(host):
    processes, ranks, count_a_kill = host
    count_a_kill()
    processes.oom_kills.spare(ranks[1].pid)
    end(*ranks)
    assert list(victims(processes)) == ["0"]


def test_a_process_that_dies_of_another_signal_is_no_victim(host):
    processes, ranks, count_a_kill = host
    count_a_kill()
    end(ranks[1], by=signal.SIGTERM)
    assert not victims(processes)


def test_anyone_else_s_sigkill_is_not_blamed_on_memory(host):
    processes, ranks, _ = host
    end(*ranks)
    assert not victims(processes)


def test_a_kill_outside_the_job_explains_no_death_just_after_it(host):
    processes, ranks, count_a_kill = host
    count_a_kill()
    processes.look()
    end(*ranks)
    assert not victims(processes)
