"""A scheduler or a container kills all that is left of a job as soon as its command has ended."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from processes import OBSRT, background, run, script, wait_for

pytestmark = pytest.mark.slow

# As SLURM's does: it is the task's parent, and then kills the step's whole cgroup.
STEP_DAEMON = """
    import contextlib, ctypes, os, pathlib, signal, subprocess, sys

    ctypes.CDLL(None).prctl(15, b"slurmstepd")  # its name
    task = subprocess.Popen(sys.argv[1:], env={**os.environ, "IN_STEP": str(os.getpid())})
    pathlib.Path("task").write_text(str(task.pid))
    status = task.wait()
    for each in pathlib.Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if b"IN_STEP=%d\\0" % os.getpid() in each.read_bytes():
                os.kill(int(each.parent.name), signal.SIGKILL)
    print("status", status)
"""

TRAINING = """
    import os, pathlib, signal, sys, time, torch

    signal.signal(signal.SIGUSR1, lambda *_: print("warned", flush=True))
    optimizer = torch.optim.SGD([torch.ones(1)])
    for _ in range(5):
        optimizer.step()
    pathlib.Path("program").write_text(str(os.getpid()))
    while not os.path.exists("end"):
        time.sleep(0.05)
    sys.exit(7)
"""
SCRIPT = f"#!/bin/sh\n{sys.executable} program.py\nexit $?\n"
COMMAND = [*OBSRT, "run", "--port=0", "--discovery-dir=targets", "--report=report.json"]


def steps_in(directory):
    path = directory / "report.json"
    return path.exists() and json.loads(path.read_text())["steps"]


@contextlib.contextmanager
def step(directory, command):
    """Gives the pids of the daemon, the task and the program, once that has made its steps."""
    script(directory, TRAINING), script(directory, SCRIPT, "wrap.sh").chmod(0o755)
    daemon = sys.executable, script(directory, STEP_DAEMON, "daemon.py")
    env = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}
    options = {"env": env, "cwd": directory, "stdin": subprocess.DEVNULL, "start_new_session": True}
    with background(*daemon, *COMMAND, command, log=directory / "log", **options) as process:
        path = directory / "program"
        program = int(wait_for(lambda: path.exists() and path.read_text(), "its steps"))
        yield int((directory / "task").read_text()), program
        process.wait(120)


@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [
        ("./wrap.sh", "exit", 7),
        ("./wrap.sh", "terminate", 128 + signal.SIGTERM),
        ("program.py", "terminate", -signal.SIGTERM),
        ("program.py", "kill", -signal.SIGKILL),
    ],
)
def test_a_step_leaves_its_report_one_summary_and_no_target(tmp_path, command, ending, status):
    with step(tmp_path, command) as (_, program):
        if ending == "exit":
            (tmp_path / "end").touch()
        elif ending == "kill":
            os.kill(program, signal.SIGKILL)
        else:
            os.kill(program, signal.SIGTERM)
    said = (tmp_path / "log").read_text()
    assert said.endswith(f"status {status}\n") and said.count(" ops in ") == 1, said
    assert steps_in(tmp_path) == 5 and not list((tmp_path / "targets").iterdir())


@pytest.mark.parametrize("to", ["task", "tree"])
def test_a_schedulers_signal_reaches_the_program_once(tmp_path, to):
    with step(tmp_path, "program.py") as (task, _):
        with open(f"/proc/{task}/task/{task}/children") as children:
            others = list(map(int, children.read().split())) * (to == "tree")
        for pid in (task, *others):
            os.kill(pid, signal.SIGUSR1)
        wait_for(lambda: "warned" in (tmp_path / "log").read_text(), "the handler")
        wait_for(lambda: steps_in(tmp_path), "a draft of the report")
        (tmp_path / "end").touch()
    assert (tmp_path / "log").read_text().count("warned") == 1


def test_a_script_that_is_a_containers_command_leaves_its_report(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if "CI" not in os.environ and run(*container, "true").returncode:
        pytest.skip("this user may not make namespaces")
    script(tmp_path, TRAINING), script(tmp_path, SCRIPT, "wrap.sh").chmod(0o755)
    (tmp_path / "end").touch()
    result = run(*container, *COMMAND, "./wrap.sh", cwd=tmp_path, timeout=120)
    assert (result.returncode, result.stderr.count(" ops in "), steps_in(tmp_path)) == (7, 1, 5)
