"""What the live page and `obsrt top` make of given figures, served by the real endpoint."""

import dataclasses
import json
import socket
import threading
import time

import pytest
from playwright.sync_api import expect
from processes import OBSRT, succeed

from obsrt.hub.serve.endpoint import Endpoint
from obsrt.hub.serve.routes import routes
from obsrt.record import keys as k
from obsrt.record.figures import Histogram, Sampled, Tally
from obsrt.record.history import SlowStep, Steps
from obsrt.record.snapshot import Snapshot
from obsrt.views.live.history import MAX_POINTS, history
from obsrt.views.live.job import Job
from obsrt.views.live.view import view

BOUNDS, MIB = (0.001, 0.1, 1.0), 2**20
MARKUP = "<img src=x onerror=alert(1)>"
PARTS = {("data", "loader"): 0.1, ("forward", "ops"): 0.3, ("backward", "ops"): 0.6}
ADD, SORT = k.OpKey("aten::add", "cpu"), k.OpKey("aten::sort", "cpu")
LONG_SITE = k.Site(f"/src/{'a_long_name_' * 6}.py", 7, "train")


def calls(count, seconds):
    counts = [0] * (len(BOUNDS) + 1)
    counts[sum(seconds > bound for bound in BOUNDS)] = count
    return Histogram(BOUNDS, tuple(counts), count * seconds)


def step(number, seconds, ended):
    times = tuple(seconds * PARTS.get((x, y), 0) for x in k.PHASES for y in k.ACTIVITIES)
    return Steps(1, number, ended, seconds, 1, seconds, 0, 0, 0, 0, 0, 0, 0, times)


def training(steps=100, seconds=0.05, **changes):
    """It made a step each second, until a minute ago."""
    began, whole = time.time() - 60 - steps, steps * seconds
    fields = {
        "steps": calls(steps, seconds),
        "steps_ended": steps,
        "ops": {ADD: calls(1000 * steps, 1e-5)},
        "syncs": {
            k.SyncKey("aten::item", "cuda:0", LONG_SITE): Tally(
                steps, 0, 0.1, steps, steps, 0, steps
            )
        },
        "history": tuple(step(n, seconds, began + n) for n in range(1, steps + 1)),
        "memory": {k.MemoryKey("cuda:0", "allocated"): 300 * MIB},
        "times": {k.TimeKey(*key, True): whole * share for key, share in PARTS.items()},
        "modules": {k.ModuleKey(MARKUP, "Linear", "forward", True): whole * 0.3},
        "frames": {k.FrameKey("a", "", __file__, 1, MARKUP, True): Sampled(whole, whole, 0)},
    }
    return Snapshot(k.Build("1", "2", "native"), 60.0 + steps, **{**fields, **changes})


class Served:
    def __init__(self, url):
        self.url, self.snapshot, self.job = url, training(), Job("train.py", 1, 1.0, 0)
        self._began = time.monotonic()

    def read(self):
        seconds = self.snapshot.seconds + time.monotonic() - self._began
        return dataclasses.replace(self.snapshot, seconds=seconds)

    def describe(self):
        return dataclasses.replace(self.job, now=time.time())


@pytest.fixture
def served():
    listener = socket.create_server(("127.0.0.1", 0))
    served, done = Served(f"http://127.0.0.1:{listener.getsockname()[1]}/"), threading.Event()
    served.endpoint = Endpoint(
        listener, routes(served.read, served.describe, lambda: done.wait(20) and False)
    )
    served.endpoint.serve()
    yield served
    done.set()
    served.endpoint.close()


@pytest.fixture(params=[1280, 390])
def show(request, visit, served):
    def show(snapshot):
        served.snapshot = snapshot
        page = visit(served.url, request.param)
        expect(page.get_by_role("status")).to_have_text("Live")
        return page

    return show


def cells(page, table, column):
    return page.locator(f'table[aria-label="{table}"] td[data-column="{column}"]')


def tile(page, name):
    return page.locator("#totals div", has=page.get_by_text(name, exact=True)).locator("dd")


def legend(page, chart):
    return page.get_by_label(chart, exact=True).locator(".u-series:visible")


def has_ink(page, chart):
    """Whether the chart's canvas has any colour: its axes are grey."""
    return (
        page.get_by_label(chart, exact=True)
        .locator("canvas")
        .evaluate("""canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((red, i) => i % 4 == 0 && Math.abs(red - data[i + 2]) > 100);
    }""")
    )


def test_the_page_opens_with_the_verdict_and_where_the_time_goes(show):
    page = show(training(slow_steps=(SlowStep(step(42, 2.0, time.time()), 0.05),)))
    expect(page.locator("#verdict")).to_contain_text("A step takes 50 ms, 60% of it in the back")
    phases = page.get_by_label("By phase", exact=True)
    expect(phases).to_be_in_viewport()
    expect(phases.locator("li")).to_have_text(
        ["data 10.0%, 5 ms", "forward 30.0%, 15 ms", "backward 60.0%, 30 ms"]
    )
    widths = phases.locator("span").evaluate_all("all => all.map(x => x.offsetWidth)")
    assert [x / sum(widths) for x in widths] == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    expect(page.get_by_label("By activity").locator("li").first).to_have_text("ops 90.0%, 45 ms")
    expect(cells(page, "Modules", "Module")).to_have_text([MARKUP])
    expect(cells(page, "Modules", "Forward")).to_have_text(["15 ms"])
    expect(cells(page, "Lines", "Source")).to_have_text([f'"""{__doc__}"""'])
    expect(cells(page, "Slow steps", "Longest phase")).to_have_text(["backward, 60%"])
    expect(page.get_by_label("Flame graph")).to_contain_text(MARKUP)
    expect(page).to_have_title("train.py - obsrt")
    assert page.locator("img").count() == 0 and page.problems == []


def test_advice_and_every_figure_fit_the_width(show):
    page = show(training())
    expect(cells(page, "Lines at fault", "Advice")).to_be_visible()
    assert page.evaluate("""[document.documentElement, ...document.querySelectorAll(".scroll")]
        .every(each => each.scrollWidth <= each.clientWidth)""")


def test_a_page_opened_late_has_each_ranks_steps_and_counts_them_once(show):
    ranks = {"0": training(), "1": training(seconds=0.08)}
    both = tuple(sorted(ranks["0"].history + ranks["1"].history, key=lambda each: each.ended))
    page = show(training(200, 0.065, ranks=ranks, history=both))
    expect(tile(page, "Steps").first).to_have_text("100")
    expect(tile(page, "Step time").first).to_have_text("65 ms")
    expect(tile(page, "Memory, cuda:0").first).to_have_text("300 MiB")
    expect(cells(page, "Ranks", "Step time")).to_have_text(["50 ms", "80 ms"])
    expect(legend(page, "Step time")).to_have_text(["rank 050 ms", "rank 180 ms"])
    assert has_ink(page, "Step time")


def test_a_lone_point_is_drawn_and_a_p99_past_the_last_bucket_says_so(show, served):
    page = show(training(steps=1))
    served.snapshot = training(steps=1, ops={**served.snapshot.ops, SORT: calls(1, 2.5)})
    expect(legend(page, "Op latency").last).to_have_text("p99over 1 s")
    expect(cells(page, "Ops", "p99").first).to_have_text("over 1 s")
    assert has_ink(page, "Step time")


def test_unlike_rates_have_a_chart_each_and_a_restart_while_paused_clears_them(show, served):
    page = show(training())
    served.snapshot = dataclasses.replace(training(200), seconds=served.snapshot.seconds)
    for name in ("Ops", "Steps", "Syncs"):
        expect(legend(page, f"{name} per second")).to_have_count(1)
    page.get_by_role("button", name="Pause").click()
    # The new run is older than the last one seen, and has done less.
    served.snapshot = dataclasses.replace(training(5), seconds=served.snapshot.seconds + 1)
    served.job = Job("next.py", 2, 2.0, 0)
    expect(page.locator("h1")).to_have_text("train.py")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("h1")).to_have_text("next.py")
    expect(legend(page, "Ops per second")).to_have_text("ops0")
    expect(page.get_by_label("Steps per second")).to_be_hidden()


def test_with_no_steps_totals_are_called_totals_and_the_page_says_why_it_has_no_breakdown(show):
    stepless = {"steps_ended": 0, "times": {}, "build": k.Build("1", "2", "python")}
    page = show(dataclasses.replace(training(), **stepless))
    expect(page.locator("#verdict")).to_contain_text("the Python probe takes none")
    expect(cells(page, "Lines at fault", "In all")).to_have_text(["100 syncs in aten::item"])
    expect(page.get_by_label("Flame graph")).to_be_hidden()


def test_a_lost_endpoint_is_not_taken_for_an_ending(show, served):
    page = show(training())
    served.endpoint.close()
    expect(page.get_by_role("status")).to_have_text("The program does not answer")
    expect(page.get_by_role("alert")).to_contain_text("What happened since is not known.")
    expect(tile(page, "Steps").first).to_have_text("100")


def test_top_shows_a_hung_job_at_rest(served):
    served.snapshot = training(ops={ADD: calls(10**5, 1e-5), SORT: calls(1, 2.5)})
    text = succeed(*OBSRT, "top", served.url, timeout=60).stdout
    assert text.startswith("train.py (pid 1)") and "A step takes 50 ms" in text
    assert "each second: 0.0 ops, 0.0 steps" in text and "over 1 s" in text
    assert 60 <= float(text.partition("the last ended ")[2].split()[0]) < 120


def test_a_remote_request_gets_no_source_of_the_lines():
    def text(is_local):
        return json.dumps(view(training(), Job("train.py", 1, 0, 0), with_source=is_local))

    assert __doc__ in text(True) and __doc__ not in text(False) and __file__ not in text(False)


def test_a_long_history_is_thinned_and_keeps_its_longest_step():
    steps = [step(n, 3.0 if n == 777 else 0.05, 1000.0 + n) for n in range(5000)]
    thinned = history(training(history=tuple(steps)))
    assert MAX_POINTS / 2 <= len(thinned["times"]) <= MAX_POINTS
    assert max(thinned["step_seconds"]["longest"]) == 3.0
