"""Runs jobs that hold still at a scene, until the test lets them go on."""

import contextlib
import json
import os
import re
import signal
import textwrap
import time

from processes import OBSRT, announced_port, background, get, script, succeed, wait_for

HOLD = """
    import os, pathlib

    def held(scene):
        if not os.path.exists(f"{scene}.begun"):
            pathlib.Path(f"{scene}.begun").write_text(str(os.getpid()))
        return not os.path.exists(f"{scene}.ended")
"""
NOTICE = "stalled, and is left running"


class Job:
    def __init__(self, directory, process, source):
        self.directory, self.process, self._source = directory, process, source
        self.port = announced_port(process, directory / "log")
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def line(self, mark):
        """The site of the line that ends in this comment."""
        lines = enumerate(self._source.splitlines(), 1)
        (number,) = [number for number, text in lines if text.endswith(f"# {mark}")]
        return f"program.py:{number}"

    def until(self, condition, what):
        def met():
            result = condition()
            assert result or self.process.poll() is None, self.log
            return result

        return wait_for(met, what, 180)

    def reach(self, scene):
        """Returns the pid of the process that is held."""
        path = self.directory / f"{scene}.begun"
        return int(self.until(lambda: path.exists() and path.read_text(), scene))

    def has_begun(self, scene):
        return (self.directory / f"{scene}.begun").exists()

    def end(self, scene):
        (self.directory / f"{scene}.ended").touch()

    def live(self):
        return json.loads(get(f"{self.url}/live.json"))["model"]

    def stalled(self):
        """What the page says of a stall."""
        now = self.live()
        first = now["findings"]["items"][:1] if now["state"] == "stalled" else []
        return "".join(f"Stalled. {each['title']}: {each['detail']}" for each in first)

    def scrape(self):
        return get(f"{self.url}/metrics")

    def stall(self, words=""):
        return self.until(lambda: words in (text := self.stalled()) and text, "a stall")

    def go_on(self, scene):
        """Ends a scene that is a stall, and waits until the hub has seen that."""
        said = self.stall().partition("No progress")[0]
        self.end(scene)
        self.until(lambda: said not in self.stalled(), "the end of the stall")

    def stays_healthy(self, scene, seconds=3):
        self.reach(scene)
        notices, until = self.log.count(NOTICE), time.monotonic() + seconds
        while time.monotonic() < until:  # the absence of a stall is only seen over time
            assert not self.stalled(), scene
            time.sleep(0.5)
        assert self.log.count(NOTICE) == notices, self.log
        self.end(scene)

    def stacks(self, *options):
        return succeed(*OBSRT, "stacks", self.url, *options, timeout=120).stdout

    def findings(self, status=0):
        """The stalls in its report, once it has ended."""
        assert self.process.wait(180) == status, self.log
        (path,) = wait_for(lambda: list(self.directory.glob("report*.json")), "the report", 60)
        found = json.loads(path.read_text())["findings"]
        stalls = [each for each in found if each["kind"] == "stall"]
        assert found[: len(stalls)] == stalls
        return stalls


def with_scenes(directory, source):
    # As if it were part of Python, so that a stack that ends in it has the program's line.
    held = f"exec(compile({textwrap.dedent(HOLD)!r}, '<frozen scenes>', 'exec'))"
    script(directory, held, "scenes.py")
    return script(directory, source)


@contextlib.contextmanager
def job(directory, source, *options, env=None, arguments=(), **settings):
    command = [*OBSRT, "run", "--port=0", "--discovery-dir=off", "--report=report.json", *options]
    command += with_scenes(directory, source), *arguments
    settings |= {"env": {"GLOO_SOCKET_IFNAME": "lo", **(env or {})}, "start_new_session": True}
    with background(*command, log=directory / "log", cwd=directory, **settings) as process:
        try:
            yield Job(directory, process, textwrap.dedent(source).lstrip("\n"))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def blocks(stacks):
    """By their headings, without pids."""
    parts = (each.partition("\n") for each in stacks.split("\n\n"))
    return {re.sub(r" \(pid \d+\)| \d{3,}", "", head): body for head, _, body in parts}
