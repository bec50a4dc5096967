"""The live page and `obsrt top` on real programs, as they start, are edited and end."""

import concurrent.futures
import contextlib
import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from processes import OBSRT, TORCHRUN, announced_port, background, get, run, script, wait_for

from obsrt.record import sources

OBEDIENT = """
    import os, signal, sys
    exec(input())
"""
TRAINING = """
    import torch
    weight = torch.empty(4, device="cuda").uniform_().requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    def train():
        for _ in range(10):
            weight.sum().backward()
            optimizer.step()
            weight[0].item()  # as it ran
    train()
    print("trained", flush=True)
    input()
    train()
    input()
    weight + torch.ones(4)
"""


@contextlib.contextmanager
def running(directory, *words):
    log, command = directory / "log", [*OBSRT, "run", "--port=0", *words]
    with background(*command, log=log, stdin=subprocess.PIPE, cwd=directory) as process:
        process.url, process.log = f"http://127.0.0.1:{announced_port(process, log)}/", log
        yield process


def tell(process, line=""):
    process.stdin.write(f"{line}\n".encode())
    process.stdin.flush()


def last_figures(process, line):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        last = pool.submit(get, process.url + "last.json")
        wait_for(last.running, "the request", 10)
        for _ in range(5):  # by which time the hub holds it
            get(process.url + "live.json")
        tell(process, line)
        return json.loads(last.result(60))


def test_the_page_follows_a_program_through_set_up_an_edit_and_a_crash(visit, tmp_path):
    path = script(tmp_path, TRAINING)
    with running(tmp_path, "--simulate-gpus=1", path) as process:
        wait_for(lambda: "trained" in process.log.read_text(), "the first steps", 120)
        path.write_text("edited = True\n" * 20)
        pages = [visit(process.url, width) for width in (1280, 390)]
        for page in pages:
            expect(page.locator("h1")).to_have_text("program.py")
            expect(page.get_by_label("Lines at fault")).to_contain_text("item()  # as it ran")
        tell(process)
        for page in pages:
            expect(page.get_by_label("Ops of set-up")).to_contain_text("aten::uniform_")
            expect(page.get_by_label("Ops", exact=True)).to_contain_text("aten::sum")
            expect(page.get_by_label("Ops", exact=True)).not_to_contain_text("aten::uniform_")
        tell(process)
        assert process.wait(60) == 1
    for page in pages:
        expect(page.get_by_role("status")).to_have_text("Ended")
        expect(page.locator(".headline")).to_contain_text("uncaught PlacementError: aten::add")
        expect(page.locator(".tiles div", has_text="Placement errors")).to_contain_text("1")
    assert "item()  # as it ran" in process.log.read_text()  # in the summary


@pytest.mark.parametrize(
    ("line", "words", "failed"),
    [
        ("pass", "exited with no uncaught exception", False),
        ("sys.exit(3)", "exited with no uncaught exception", False),
        ("{}['k']", "ended with an uncaught KeyError: 'k'", True),
        ("signal.raise_signal(signal.SIGINT)", "uncaught KeyboardInterrupt", True),
        ("os.kill(os.getpid(), 9)", "ended without saying how", True),
        ("import torch; signal.raise_signal(signal.SIGTERM)", "was ended by SIGTERM", True),
        ("import code; code.InteractiveInterpreter().runsource('1/0')", "no uncaught", False),
    ],
)
def test_the_last_figures_say_how_the_program_ended(tmp_path, line, words, failed):
    script(tmp_path, OBEDIENT)
    with running(tmp_path, "-m", "program", "--password=secret") as process:
        last = last_figures(process, line)["model"]
    assert last["headline"].startswith("program ") and words in last["headline"]
    assert (last["is_bad"], last["state"], last["endings"]) == (failed, "ended", [])
    assert "secret" not in json.dumps(last)


def test_a_rank_that_raises_is_named(tmp_path):
    source = """
        import os, torch
        if os.environ["RANK"] == "1":
            print("ready", flush=True)
            raise ValueError(input())
    """
    with running(tmp_path, *TORCHRUN, "--nproc-per-node=2", script(tmp_path, source)) as process:
        wait_for(lambda: "ready" in process.log.read_text(), "the ranks", 120)
        headline = last_figures(process, "a bad batch")["model"]["headline"]
    assert headline.startswith("program.py lost rank 1, which ended with an uncaught ValueError: a")


def test_top_ends_with_the_program_and_says_how(tmp_path):
    source = """
        import os, pty, subprocess, sys, obsrt
        screen, terminal = pty.openpty()
        session = obsrt.start(port=0)
        top = subprocess.Popen([sys.executable, "-m", "obsrt", "top", session.url], stdout=terminal)
        os.close(terminal)
        seen = b""
        while b"0.0 ops" not in seen:
            seen += os.read(screen, 65536)
        session.stop()
        while b"still be running" not in seen:
            seen += os.read(screen, 65536)
        print(top.wait(), seen.decode().rpartition("\\x1b[?1049l")[2])
    """
    result = run(sys.executable, script(tmp_path, source), timeout=60)
    assert result.stdout.startswith("0 program.py stopped obsrt") and "It ran for" in result.stdout


def test_a_file_is_quoted_as_it_was_or_not_at_all(tmp_path):
    main, early, late = (script(tmp_path, "old\n", f"{name}.py") for name in "abc")
    began = late.stat().st_ctime
    sources.begin(began, str(main))
    sources.keep(str(early))
    for path in (main, early, late):
        wait_for(lambda x=path: x.write_text("new\n") and x.stat().st_ctime > began, "a tick", 10)
    assert [sources.line(str(path), 1) for path in (main, early, late)] == ["old", "old", ""]
    sources.begin(late.stat().st_ctime, str(main))
    assert [sources.line(str(path), 1) for path in (main, early, late)] == ["old", "new", "new"]
