"""What the panels show for known histories, which are loaded into a real Prometheus."""

import contextlib
import time

import pytest
from grafana import choices, look
from processes import prometheus, succeed

pytestmark = pytest.mark.slow

NOW = int(time.time()) // 7200 * 7200 - 60  # all in one block of Prometheus's, which loads fastest
TIMES = range(NOW - 120, NOW + 1, 5)
WINDOW = 20


class Program:
    """The series of one rank, or of a program with none."""

    def __init__(self, instance, job="obsrt", probe="native", until=NOW, **labels):
        self.labels, self.until, self.series = dict(job=job, instance=instance, **labels), until, {}
        self.level("obsrt_build_info", 1, probe=probe, version="1", torch="2")
        self.level("obsrt_folded_events_total", 0)
        self.rising("obsrt_overhead_seconds_total", 0.25)

    def add(self, name, value_at, **labels):
        pairs = ",".join(f'{k}="{v}"' for k, v in {**self.labels, **labels}.items() if v)
        self.series[f"{name}{{{pairs}}}"] = {t: value_at(t) for t in TIMES if t <= self.until}
        return self

    def level(self, name, value, **labels):
        return self.add(name, lambda t: value, **labels)

    def rising(self, name, each_second, **labels):
        return self.add(name, lambda t: each_second * (t - TIMES[0]), **labels)

    def steps(self, seconds, waiting=None):
        self.rising("obsrt_step_duration_seconds_count", 1 / seconds)
        self.rising("obsrt_step_duration_seconds_sum", 1)
        if waiting is not None:
            self.rising("obsrt_collective_wait_seconds_total", waiting / seconds)
        return self

    def memory(self, device, **states):
        for state, value in states.items():
            self.level("obsrt_device_memory_bytes", value, device=device, state=state)
        return self

    def warned(self, count, file="a/utils.py"):
        where = {"site": "utils.py:2", "source_file": file, "src": "cpu", "dst": "cuda:0"}
        return self.level("obsrt_placement_warnings_total", count, op="aten::add", **where)

    def ended(self, ago=60):
        return self.level("obsrt_end_time_seconds", NOW - ago, rank="", run="")


def up(instance, value, job="obsrt"):
    return {f'up{{job="{job}",instance="{instance}"}}': dict.fromkeys(TIMES, value)}


@contextlib.contextmanager
def history(directory, *parts):
    merged = {k: v for part in parts for k, v in getattr(part, "series", part).items()}
    samples = [f"{name} {x} {t}\n" for name, points in merged.items() for t, x in points.items()]
    file = directory / "history.txt"
    file.write_text("".join(samples) + "# EOF\n")
    succeed("promtool", "tsdb", "create-blocks-from", "openmetrics", file, directory / "data")
    with prometheus(directory) as server:
        yield server


def screen(server, board, **selected):
    return look(server, board, at=NOW, window=WINDOW, **selected)[board]


def test_a_target_that_never_answered_is_lost_and_other_exporters_are_not(tmp_path):
    with history(tmp_path, up("a:1", 0), up("b:1", 0), up("c:1", 0, job="node")) as server:
        assert choices(server, "overview")["job"] == []
        lost = screen(server, "overview").stats["Lost targets"]
    assert (lost.text, lost.red) == ("2", True)


@pytest.mark.parametrize("honor_labels", [True, False])
def test_a_pushed_job_is_in_the_totals_for_a_while_and_alive_nowhere(tmp_path, honor_labels):
    def pushed(host, **labels):
        if honor_labels:
            return Program(host, **labels)
        return Program(
            "gateway:1", "gateway", exported_job="obsrt", exported_instance=host, **labels
        )

    # Its counters rise, as they seem to when a second push replaces the first.
    recent = pushed("new", probe="python", run="r", rank="0").ended().steps(1, 0.5).warned(3)
    recent.memory("cpu", resident=99, total=100).rising("obsrt_all_copies_total", 1)
    old = pushed("old").ended(ago=3600).warned(5, "old/utils.py")
    with history(tmp_path, recent, old, up("gateway:1", 1, job="gateway")) as server:
        screens = look(server, at=NOW, window=WINDOW)
    for board, each in screens.items():
        shown = {*each.stats, *each.graphs, *each.tables} - each.blank()
        tables = {"Lines with placement warnings"} if board in ("overview", "placement") else set()
        assert shown == tables, board
    assert {cell.text for cell in screens["overview"].stats.values()} == {"Not measured"}
    assert screens["placement"].rows("Lines with placement warnings") == [
        ("utils.py:2", "a/utils.py", "aten::add", "cpu", "cuda:0", "3", "-")
    ]


def test_files_of_one_name_have_a_row_each_and_a_scraped_and_pushed_rank_counts_once(tmp_path):
    scraped = Program("host:1", run="r", rank="0", until=NOW - 60).warned(6)
    pushed = Program("host", run="r", rank="0").ended().warned(7)
    other = Program("host:2", job="train").warned(2).warned(1000, "b/utils.py")
    with history(tmp_path, scraped, pushed, other) as server:
        shown = screen(server, "placement", job=["obsrt", "train"])
    title = "Lines with placement warnings"
    assert shown.rows(title, "source_file", "Warnings") == [
        ("b/utils.py", "1 K"),
        ("a/utils.py", "9"),
    ]
    ((path, chosen),) = shown.tables[title][0]["op"].links
    assert path == "/d/obsrt-ops"
    assert (chosen["var-op"], chosen["var-job"]) == (["aten::add"], ["obsrt", "train"])


def test_the_overview_marks_the_slow_probe_and_shows_peaks_against_the_limit(tmp_path):
    slow = Program("a:1", probe="python").memory(
        "cuda:0", allocated=20, reserved=99, peak=97, total=100
    )
    for what, count in (("rows", 3), ("steps", 4)):
        slow.level("obsrt_dropped_total", count, what=what)
    ranks = [Program("b:1", run="r", rank=rank) for rank in "01"]
    ranks[0].memory("cpu", resident=10, peak=12, cgroup=30, total=40)
    with history(tmp_path, slow, Program("b:1"), *ranks) as server:
        shown = screen(server, "overview")
    assert sorted(shown.rows("Programs")) == [
        ("a:1", "-", "python (slow)", "1", "2", "0", "7", "25%"),
        ("b:1", "r", "native", "1", "2", "0", "0", "25%"),
    ]
    marked = [row["instance"].text for row in shown.tables["Programs"] if row["probe"].red]
    assert marked == ["a:1"]
    assert (shown.stats["Slow probes"].text, shown.stats["Slow probes"].red) == ("1", True)
    assert {legend: cell.text for legend, cell in shown.graphs["Memory in use"].items()} == {
        "a:1 cuda:0": "20%",
        "a:1 cuda:0 peak": "97%",
        "b:1 r cpu": "75%",
        "b:1 r cpu peak": "75%",
    }


def test_ranks_are_compared_within_their_run_and_only_where_waits_are_measured(tmp_path):
    def run(name, seconds, *waits):
        return [
            Program(f"{name}{rank}:1", run=name, rank=str(rank)).steps(seconds, wait)
            for rank, wait in enumerate(waits)
        ]

    untimed = "obsrt_untimed_collectives_total"
    runs = {name: run(name, 1, 0.5, 0) for name in ("rising", "new", "once")}
    runs["rising"][0].rising(untimed, 2, collective="send")
    runs["once"][0].level(untimed, 1, collective="send")
    runs["new"][0].level(untimed, 1, collective="send")
    for name, points in runs["new"][0].series.items():
        if name.startswith(untimed):
            runs["new"][0].series[name] = {t: x for t, x in points.items() if t >= NOW - 10}
    runs |= {"slow": run("slow", 4, 3, 3, 1), "unmeasured": run("unmeasured", 1, None, None)}
    with history(tmp_path, *(rank for ranks in runs.values() for rank in ranks)) as server:
        assert choices(server, "distributed")["run"] == sorted(runs)
        shown = screen(server, "distributed")
        picked = screen(
            server, "distributed", run=["slow", "rising"], instance=["slow2:1", "rising1:1"]
        )
    assert shown.rows("Straggler") == [
        ("obsrt", "slow", "slow2:1", "2", "3 s", "2 s"),
        ("obsrt", "once", "once1:1", "1", "1 s", "250 ms"),
    ]
    assert shown.lines("Own work by rank") == pytest.approx(
        {"slow rank 0": 1, "slow rank 1": 1, "slow rank 2": 3, "once rank 0": 0.5, "once rank 1": 1}
    )
    assert len(shown.lines("Step time by rank")) == 11
    assert shown.lines("Collectives not timed") == {"rising send": 2, "new send": 0, "once send": 0}
    assert picked.lines("Step time by rank") == {"slow rank 2": 4, "rising rank 1": 1}
    assert picked.lines("Own work by rank") == {"slow rank 2": 3}


def test_the_anatomy_adds_up_to_the_mean_step_of_the_programs_that_measure_it(tmp_path):
    def spending(program, **shares):
        for name, share in shares.items():
            phase, activity = name.split("_")
            program.rising("obsrt_step_time_seconds_total", share, phase=phase, activity=activity)
        return program

    fast, slow = (Program("a:1", run="r", rank=rank) for rank in "01")
    spending(fast.steps(0.25), forward_ops=0.5, backward_ops=0.5)
    spending(slow.steps(1), forward_ops=0.25, backward_ops=0.25, data_loader=0.5)
    server_with_no_steps = spending(Program("b:1"), forward_python=1)
    on_python = Program("c:1", probe="python").steps(0.01)
    for rank, device, seconds in (fast, "cuda:0", 0.2), (slow, "cuda:1", 0.4):
        rank.rising("obsrt_module_seconds_total", 0.1, module="h.*.attn", phase="forward")
        rank.rising("obsrt_module_seconds_total", 0.2, module="h.*.attn", phase="backward")
        rank.rising("obsrt_device_timed_steps_total", 0.5)
        rank.rising("obsrt_phase_device_seconds_total", seconds / 2, phase="forward", device=device)
    fast.rising("obsrt_module_seconds_total", 0.15, module="head", phase="forward")
    slow.level("obsrt_slow_step_seconds", 3, step="70", phase="data")
    slow.level("obsrt_slow_step_seconds", 9, step="120", phase="other")

    with history(tmp_path, fast, slow, server_with_no_steps, on_python) as server:
        screens = look(server, "anatomy", "overview", at=NOW, window=WINDOW)
        serving = screen(server, "anatomy", instance=["b:1"])
        unmeasured = screen(server, "anatomy", instance=["c:1"])
    shown = screens["anatomy"]
    for title, lines in {
        "Each step by phase": {"data": 0.1, "forward": 0.15, "backward": 0.15},
        "Each step by activity": {"loader": 0.1, "ops": 0.3},
        "Share of time by phase": {"data": 0.5 / 3, "forward": 1.75 / 3, "backward": 0.25},
        "Share of time by activity": {"loader": 0.5 / 3, "ops": 0.5, "python": 1 / 3},
        "Heaviest modules (estimates)": {"h.*.attn": 0.2, "head": 0.05},
        "Device time by phase": {"cuda:0 forward": 0.2, "cuda:1 forward": 0.4},
    }.items():
        assert shown.lines(title) == pytest.approx(lines), title
        if title.startswith("Share"):
            assert screens["overview"].lines(title) == pytest.approx(lines), title
    assert shown.rows("All modules (estimates)") == [
        ("h.*.attn", "1.20 mins", "24 s", "48 s"),
        ("head", "18 s", "18 s", "-"),
    ]
    assert shown.rows("Slow steps", "run", "rank", "step", "phase", "Took") == [
        ("r", "1", "120", "other", "9 s"),
        ("r", "1", "70", "data", "3 s"),
    ]
    assert serving.lines("Share of time by phase") == {"forward": 1}
    assert serving.lines("Each step by phase") == {}
    assert serving.rows("Slow steps") == [("none", "0 s")]
    assert unmeasured.blank() == {*unmeasured.graphs, *unmeasured.tables} - {
        "Lines that compile again"
    }
