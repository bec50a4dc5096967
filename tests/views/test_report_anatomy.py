"""The step's breakdown in the summary, the page and the file, for snapshots of known times."""

import dataclasses
import json
import re

import pytest

from obsrt.base.errors import ObsrtError
from obsrt.record import keys as k
from obsrt.record.figures import Histogram, Sampled, Tally
from obsrt.record.history import SlowStep, Steps
from obsrt.record.keys import ACTIVITIES
from obsrt.record.snapshot import Snapshot
from obsrt.views.report import document, history
from obsrt.views.report.merging import merged
from obsrt.views.report.page import page
from obsrt.views.report.summary import summary

MARKUP = "</script><!--<script>alert(1)</script><img src=x>"
LONG = "model.language_model.encoder.layers.11.self_attention.query_key_value_projection"
VERDICT = "A step takes 100 ms, 50% of it in the backward pass"


def calls(count, seconds):
    return Histogram((), (count,), seconds)


def step(number, seconds=0.1, thread=1):
    """All of its time is the loader's."""
    times = [0.0] * len(k.PHASES) * len(k.ACTIVITIES)
    times[k.ACTIVITIES.index("loader")] = seconds
    return Steps(thread, number, 1e9 + number, seconds, 1, seconds, 9, 0, 0, 0, 0, 0, 0, (*times,))


def snapshot(steps=10, scale=1.0, name="forward", device="cuda:0", is_behind=False):
    """Steps of 100 ms times `scale`."""
    unit, stepped = (steps or 1) * scale / 1000, steps > 0
    times = {
        ("data", "loader"): 10,
        ("forward", "ops"): 25,
        ("backward", "ops"): 50,
        ("other", "python"): 15,
    }
    modules = {(LONG, "Linear", "forward"): 20, (LONG, "Linear", "backward"): 40}
    modules[name, "ReLU", "forward"] = 5
    frames = {
        ("a", "", "train.py", 9, "<module>"): (100, 15, 15),
        ("b", "a", "model.py", 3, name): (60, 60, 0),
        ("c", "a", "data.py", 7, "load"): (25, 25, 0),
    }
    return Snapshot(
        k.Build("1", "2", "native"),
        5.0,
        calls(steps, steps * scale / 10),
        steps_ended=steps,
        ops={
            k.OpKey("aten::normal_", "cpu"): calls(4, 3.0),
            k.OpKey("aten::_scaled_dot_product_efficient_attention_backward", device): calls(
                123_456_789, 0.75
            ),
        },
        copies={k.CopyKey("cpu", device, "placement", k.Site("a.py")): Tally(10**7, 10**9, 0.5)},
        times={k.TimeKey(*key, stepped): x * unit for key, x in times.items()},
        modules={k.ModuleKey(*key, stepped): x * unit for key, x in modules.items()},
        frames={k.FrameKey(*key, stepped): Sampled(*x) for key, x in frames.items()},
        device_times={k.DeviceTimeKey("backward", device, is_behind): 0.14 * scale},
        device_steps=2 if steps else None,
        slow_steps=(SlowStep(step(7, 0.9 * scale), 0.1),) if steps else (),
    )


def report(**options):
    return document.build(snapshot(**options))


def rows(text, title):
    """The cells of the block whose first line starts with `title`."""
    (block,) = (each for each in text.split("\n\n") if each.strip().startswith(title))
    return [re.split(r"  +", line.strip()) for line in block.splitlines()]


def test_the_summary_opens_with_the_verdict_and_the_breakdown():
    text = summary(report())
    assert text.splitlines()[:2] == [
        f"{VERDICT}; the host sets the pace.",
        "  123,456,793 ops in 5 s (native probe); 10 steps of 100 ms",
    ]
    assert rows(text, "each step, by phase")[1:] == [
        ["data", "10 ms", "10%", "-", "ops", "75 ms", "75%"],
        ["forward", "25 ms", "25%", "-", "python", "15 ms", "15%"],
        ["backward", "50 ms", "50%", "70 ms", "loader", "10 ms", "10%"],
        ["optimizer", "-", "0%", "-"],
        ["other", "15 ms", "15%", "-"],
    ]
    modules = rows(text, "modules, each step (estimates)")
    assert modules[1] == [f"{LONG} (Linear)", "20 ms", "40 ms", "60%"]
    assert rows(text, "lines, each step (estimates)")[3] == ["train.py:9", "15 ms", "15 ms", "15%"]
    assert rows(text, "slow steps")[1] == ["step 7", "900 ms", "100 ms", "data 100%", "loader 100%"]


def test_set_up_is_apart_from_the_steps_ops():
    text = summary(report())
    assert [row[2] for row in rows(text, "top ops, whole run")[1:]] == ["123,456,789"]
    assert [row[0] for row in rows(text, "set-up and rare ops")[1:]] == ["aten::normal_"]


def test_a_run_with_no_steps_says_nothing_of_each_step():
    text = summary(report(steps=0))
    assert "after start-up, by phase" in text and len(rows(text, "top ops")) == 3
    assert "each step" not in (text + page(report(steps=0))).lower()


def test_a_simulated_device_is_called_so_and_sets_no_pace():
    text = summary(report(device="sim:0"))
    assert text.startswith(f"{VERDICT}.\n") and "simulated device" in text


@pytest.mark.parametrize("probe", ["native", "python"])
def test_only_the_python_probe_is_blamed_for_a_missing_breakdown(probe):
    empty = document.build(Snapshot(k.Build("1", "2", probe), 1.0, calls(0, 0)))
    assert summary(empty).startswith("0 ops in 1 s")
    for text in (summary(empty), page(empty)):
        assert ("only the native probe" in text) == (probe == "python")


def test_a_name_cannot_drive_the_terminal():
    text = summary(report(name="\x1b[2J"))
    assert "\x1b" not in text and r"\x1b[2J (ReLU)" in text


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_shows_every_figure_and_a_flame_graph_that_zooms(tmp_path, visit, width):
    ranks = {"0": snapshot(), "255": snapshot()}
    content = document.build(dataclasses.replace(snapshot(name=MARKUP), ranks=ranks))
    (file := tmp_path / "report.html").write_text(page(content))
    shown = visit(file.as_uri(), width)
    assert shown.locator("#verdict").inner_text().startswith(VERDICT)
    assert shown.locator("table").first.bounding_box()["y"] < 400
    assert shown.locator("table").count() == 9
    edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(shown.locator("td, th").evaluate_all(edges)) <= width
    assert shown.evaluate("document.documentElement.scrollWidth") == width
    assert shown.get_by_role("cell", name=f"{MARKUP} (ReLU)").count() == 1

    def wait_for_share(share):
        shown.wait_for_function(
            """share => {
                const width = each => each.getBoundingClientRect().width;
                const box = document.querySelector('g[name$="(model.py:3)"] rect');
                return Math.abs(width(box) / width(document.getElementById("flame")) - share) < 0.01
            }""",
            arg=share,
            timeout=10_000,
        )

    wait_for_share(0.6)
    shown.locator('g[name$="(model.py:3)"] rect').click()
    wait_for_share(1)
    assert shown.locator(".flame-caption").inner_text() == f"60 ms, 60.0%: {MARKUP} (model.py:3)"
    redraw = "tree => drawFlame(document.getElementById('flame'), tree)"
    shown.evaluate(redraw, report(name=MARKUP, scale=2)["anatomy"]["flame"])
    shown.set_viewport_size({"width": width - 40, "height": 800})
    wait_for_share(1)
    shown.locator('g[name="all"] rect').click()
    wait_for_share(0.6)
    assert shown.locator(".flame-caption").inner_text().startswith(("200 ms", "Point at"))
    assert shown.locator("svg").count() == 1 and shown.locator("img").count() == 0
    assert (shown.asked_for, shown.problems) == ([file.as_uri()], [])


def test_hosts_are_averaged_by_their_steps():
    without = {**report(), "anatomy": None}
    hosts = [report(steps=30), report(steps=10, scale=5), report(steps=0), without]
    found, expected = merged(hosts)["anatomy"], report(scale=2)["anatomy"]
    assert [step["seconds"] for step in found.pop("slow_steps")] == [4.5, 0.9]
    del expected["slow_steps"]

    def rounded(anatomy):
        return json.loads(json.dumps(anatomy), parse_float=lambda text: round(float(text), 9))

    assert rounded(found) == rounded(expected)


def test_hosts_with_no_steps_are_added_and_keep_their_own_rows():
    found = merged([report(steps=0, name="f"), report(steps=0, name="g")])["anatomy"]
    assert (found["per"], found["seconds"]) == ("run", pytest.approx(0.2))
    assert [row["module"] for row in found["modules"]] == [LONG, "f", "g"]
    boxes = {box["name"]: box["value"] for box in found["flame"]["children"][0]["children"]}
    assert boxes == pytest.approx(
        {"load (data.py:7)": 0.05, "f (model.py:3)": 0.06, "g (model.py:3)": 0.06}
    )


def test_hosts_that_disagree_on_the_limit_name_none():
    assert summary(merged([report(), report(is_behind=True)])).startswith(f"{VERDICT}.\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["phases"].pop("data"), "anatomy.phases.data is missing"),
        (lambda x: x.update(per=["step"]), "anatomy.per cannot be ['step']"),
        (lambda x: x.update(seconds=0), "anatomy.seconds cannot be 0"),
        (lambda x: x["device"].update(limit="disk"), "anatomy.device.limit cannot be 'disk'"),
        (lambda x: x["flame"]["children"][0].update(value="1"), "children[0].value cannot be '1'"),
    ],
)
def test_a_bad_anatomy_is_refused_with_its_cause(tmp_path, change, message):
    content = report()
    change(content["anatomy"])
    (file := tmp_path / "report.json").write_text(json.dumps(content))
    with pytest.raises(ObsrtError, match=re.escape(message)):
        document.load(str(file))


def test_a_report_reads_back_as_it_was_built(tmp_path):
    (file := tmp_path / "report.json").write_text(document.dumps(snapshot()))
    assert document.load(str(file)) == report()


def test_256_ranks_of_long_history_fit_the_file_and_lose_no_step(tmp_path):
    times = (1 / 3000,) * len(step(1).times)  # whose digits take the most room
    long = tuple(step(n, 1 / 3, 4_000_000)._replace(times=times) for n in range(1, 851))
    short = tuple(step(n, thread=2) for n in range(1, 4))
    part = dataclasses.replace(
        snapshot(), history=long + short, slow_steps=(SlowStep(long[0], 1 / 7),) * 16
    )
    whole = dataclasses.replace(snapshot(), ranks=dict.fromkeys(map(str, range(256)), part))
    (file := tmp_path / "report.json").write_text(document.dumps(whole))
    assert file.stat().st_size < document.MAX_FILE_BYTES / 2
    entries = document.load(str(file))["history"]
    assert len(entries) == history.MAX_ENTRIES
    last = [each for each in entries if each["rank"] == "255"]
    assert [each["steps"] for each in last if each["thread"] == 2] == [1, 1, 1]
    assert sum(each["steps"] for each in last) == 853
    assert sum(each["phases"]["forward"] for each in last) == pytest.approx(
        850 * len(ACTIVITIES) / 3000
    )
    assert [each["first"] for each in last[-30:]] == list(range(821, 851))
