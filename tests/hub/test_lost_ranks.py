"""A job that loses a rank has its files by the time that the launcher returns."""

import json
import sys

import pytest
from processes import OBSRT, TORCHRUN, background, script

pytestmark = pytest.mark.slow

LOSING = """
    import os, signal, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(1000):
        dist.all_reduce(torch.ones(4))
        if step == 5 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def files_of(directory, *command):
    """Not through pipes, which would wait for the hub too."""
    with background(*command, log=directory / "log", cwd=directory) as launcher:
        assert launcher.wait(120) != 0
        (report,), (metrics,) = directory.glob("report*"), directory.glob("metrics*")
        assert "aten::ones" in metrics.read_text()
        assert " probe)" in (directory / "log").read_text()
    ranks = [each["rank"] for each in json.loads(report.read_text())["ranks"]]
    report.unlink(), metrics.unlink()
    return ranks


WATCHED = [*OBSRT, "run", "--port=0", "--report=report.json", "--metrics-file=metrics"]
LAUNCHER = [sys.executable, *TORCHRUN, "--nproc-per-node=2"]


@pytest.mark.parametrize("ranks", [["0", "1"], ["0"], ["1"]], ids=" and ".join)
def test_whichever_ranks_are_watched(tmp_path, ranks, request):
    program = script(tmp_path, LOSING)
    choice = (
        f'case $RANK in {"|".join(ranks)}) exec "$@";; *) exec {sys.executable} {program};; esac'
    )
    for _ in range(request.config.getoption("--lost-ranks")):
        command = [*LAUNCHER, "--no-python", "sh", "-c", choice, "sh", *WATCHED, program]
        assert files_of(tmp_path, *command) == ranks


@pytest.mark.parametrize(
    "moment", ["obsrt.hub.outputs._write", "obsrt.hub.link.member.Member.leave"]
)
def test_a_sigterm_on_the_way_out_waits_for_the_files(tmp_path, moment):
    source = f"""
        import os, signal, torch, unittest.mock
        torch.ones(1)
        unittest.mock.patch("{moment}", lambda *_: os.kill(os.getpid(), signal.SIGTERM)).start()
    """
    assert files_of(tmp_path, *WATCHED, script(tmp_path, source)) == []
