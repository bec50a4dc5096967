"""The page in Chromium, live and frozen, at two widths, for recordings of known times."""

import dataclasses
import socket
import threading
import time

import pytest
from playwright.sync_api import expect
from processes import OBSRT, succeed
from recordings import (
    ITEM,
    LONG,
    MARKUP,
    MIB,
    SOURCE,
    STARTED,
    alone,
    calls,
    host,
    part,
    tally,
)

from obsrt.analysis.report import analyse
from obsrt.hub.serve.endpoint import Endpoint
from obsrt.hub.serve.routes import DATA_PATH, routes
from obsrt.record import keys as k
from obsrt.record.recording import Ending, Recording
from obsrt.views.charts import MAX_POINTS, charts
from obsrt.views.modelling import model_of
from obsrt.views.page.document import frozen_page

SORT = ("ops", k.OpKey("aten::sort", "cpu")), calls(1, 2.5)
LONG_SITE = k.Site(f"/src/{'a_long_name_' * 6}.py", 7, "train")


def sync(seconds, site=ITEM, steps=100):
    return ("syncs", k.SyncKey("aten::item", "cuda:0", site)), tally(steps, seconds)


class Served:
    def __init__(self, url):
        self.url, self.recording, self._began = url, host(), time.monotonic()

    def read(self):
        (only,) = self.recording.recorded
        seconds = only.seconds + time.monotonic() - self._began
        return Recording((dataclasses.replace(only, seconds=seconds),))


@pytest.fixture
def served():
    listener = socket.create_server(("127.0.0.1", 0))
    served, done = Served(f"http://127.0.0.1:{listener.getsockname()[1]}/"), threading.Event()
    served.endpoint = Endpoint(listener, routes(served.read, lambda: done.wait(20) and False))
    served.endpoint.serve()
    yield served
    done.set()
    served.endpoint.close()


@pytest.fixture(params=[1280, 390])
def width(request):
    return request.param


@pytest.fixture
def live(visit, served, width):
    def live(recording):
        served.recording = recording
        page = visit(served.url, width)
        expect(page.get_by_label("The run")).to_be_visible()
        return page

    return live


@pytest.fixture(params=["live", "frozen"])
def show(request, visit, live, width, tmp_path):
    def frozen(recording):
        (file := tmp_path / "report.html").write_text(frozen_page([model_of(analyse(recording))]))
        page = visit(file.as_uri(), width)
        assert page.asked_for == [file.as_uri()]
        return page

    return live if request.param == "live" else frozen


def cells(page, table, column):
    return page.locator(f'table[aria-label="{table}"] td[data-column="{column}"]')


def tile(page, name):
    return page.locator(".tiles div", has=page.get_by_text(name, exact=True)).locator("dd").first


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


def test_a_healthy_run_opens_with_its_name_and_where_the_time_goes(show):
    page = show(alone(name=MARKUP, pause=lambda step: 2.0 * (step == 42), more=[SORT]))
    expect(page).to_have_title("train.py - obsrt")
    expect(page.locator(".headline")).to_contain_text("on 2023-11-1")
    expect(page.locator(".verdict")).to_contain_text("A step takes 120 ms, 42% of it in the back")
    phases = page.get_by_label("Each step, by phase")
    expect(phases).to_be_in_viewport()
    expect(phases.locator("li").nth(2)).to_have_text("backward 42%, 50 ms")
    widths = phases.locator("rect").evaluate_all("all => all.map(x => x.getBBox().width)")
    assert [120 * x / sum(widths) for x in widths] == pytest.approx([10, 25, 50, 35], abs=1)
    expect(cells(page, "Modules", "Module")).to_have_text([f"{LONG} ({MARKUP})"])
    expect(cells(page, "Lines", "Source").first).to_have_text("loss.backward()")
    expect(cells(page, "Slow steps", "Largest phase")).to_have_text(["other 96%"])
    expect(cells(page, "Ops", "Median")).to_have_text(["over 1 s", "20 us"])
    expect(legend(page, "Memory, cuda:0")).to_have_text(
        ["between steps200 MiB", "in a step300 MiB"]
    )
    assert has_ink(page, "Memory, cuda:0")
    assert page.locator("img").count() == 0 and page.problems == []


def test_the_first_screen_says_what_ended_the_run(show):
    error = ("out_of_memory", k.OutOfMemoryKey("aten::mm", "cuda:0", ITEM)), tally(1)
    ended = {"ended": STARTED + 160, "endings": (Ending("raised", "OutOfMemoryError"),)}
    page = show(host({"": part(more=[error, sync(0.01, LONG_SITE)])}, **ended))
    expect(page.locator(".headline")).to_contain_text(
        "train.py ran out of memory (see train.py:7), and ended with an uncaught OutOfMemoryError"
    )
    first = page.get_by_label("Lines at fault").locator("li").first
    for each in (page.locator(".headline"), first):
        expect(each).to_be_in_viewport(ratio=1)
    expect(first.locator("h3")).to_have_text("Out of memory")
    expect(first.locator("pre")).to_have_text(SOURCE[6])
    assert page.evaluate("""[document.documentElement, ...document.querySelectorAll(".scroll")]
        .every(each => each.scrollWidth <= each.clientWidth)""")
    assert page.locator("img").count() == 0 and page.problems == []


def test_after_a_slowdown_all_of_the_page_tells_of_the_present(show):
    full = ("memory", k.MemoryKey("cuda:0", "allocated")), [500 * MIB]
    page = show(alone(steps=1000, pause=lambda step: 0.3 * (step > 970), more=[full]))
    expect(page.locator(".verdict")).to_contain_text("now takes 400 ms")
    expect(page.locator(".verdict")).to_contain_text("mostly at train.py:6")
    expect(tile(page, "Step time")).to_have_text("400 ms")
    expect(page.get_by_label("A step now, by phase")).to_contain_text("other 79%, 315 ms")
    expect(page.locator("body")).not_to_contain_text("No one line stands out")
    expect(cells(page, "Memory", "Peak")).to_have_text([tile(page, "Memory, cuda:0").inner_text()])


def test_a_small_finding_is_folded_away(show):
    page = show(alone(more=[sync(0.0001)]))
    faults = page.get_by_label("Lines at fault")
    expect(faults.get_by_text(SOURCE[6])).to_be_hidden()
    faults.get_by_text("1 finding of under 1% of a step").click()
    expect(faults.get_by_text(SOURCE[6])).to_be_visible()


def box(page, name):
    return page.locator(f'g[name^="{name}"] rect')


def expect_share(page, name, share):
    page.wait_for_function(
        """([name, share]) => {
            const width = each => document.querySelector(each)?.getBoundingClientRect().width;
            return Math.abs(width(`g[name^="${name}"] rect`) / width(".flame svg") - share) < 0.01
        }""",
        arg=[name, share],
        timeout=10_000,
    )


def test_the_flame_graph_is_searched_and_zoomed_and_choices_survive_a_reload(show):
    page = show(alone(more=[SORT]))
    expect_share(page, "backward", 0.5)
    own, torchs = (box(page, x).get_attribute("fill") for x in ("train (train.py:4", "backward"))
    assert own != torchs == box(page, "forward").get_attribute("fill")
    expect(cells(page, "Functions", "Function").first).to_have_text("backward (_tensor.py)")
    expect(cells(page, "Functions", "Total")).to_have_text(["50 ms", "100 ms", "25 ms"])
    page.get_by_label("Ops", exact=True).get_by_role("button", name="Calls").click()
    page.get_by_label("Search").fill("(_TENSOR")
    box(page, "backward").click()
    page.mouse.move(0, 0)
    for _ in range(2):
        expect_share(page, "backward", 1)
        expect(page.locator(".flame-caption")).to_have_text("50 ms, 50.0%: backward (_tensor.py:4)")
        expect(page.locator(".flame-found")).to_have_text("75 ms, 75.0% found")
        assert box(page, "backward").get_attribute("fill") not in (own, torchs)
        expect(cells(page, "Ops", "Op")).to_have_text(["aten::add", "aten::sort"])
        page.reload()
    box(page, "all").click()
    expect_share(page, "backward", 0.5)
    assert page.problems == []


def test_a_refresh_keeps_the_caption_and_what_was_unfolded(live, served):
    page = live(alone(more=[sync(0.0001)]))
    page.get_by_text("1 finding of under 1%").click()
    box(page, "backward").hover()
    expect(page.locator(".flame-caption")).to_contain_text("50.0%: backward")
    served.recording = alone(steps=200, pause=lambda step: 0.001, more=[sync(0.0001, steps=200)])
    expect(tile(page, "Steps")).to_have_text("200")
    expect(page.locator(".flame-caption")).to_contain_text("49.5%: backward")
    expect(page.locator("details pre")).to_be_visible()


def test_each_rank_has_its_line_and_steps_count_once(show):
    page = show(host({"0": part(), "1": part(pause=lambda step: 0.03)}))
    expect(tile(page, "Steps")).to_have_text("100")
    expect(page.get_by_label("The run")).to_contain_text("100 steps of 115 ms")
    expect(cells(page, "Ranks", "Mean step")).to_have_text(["100 ms", "130 ms"])
    expect(legend(page, "Step time")).to_have_text(["rank 0100 ms", "rank 1130 ms"])
    assert has_ink(page, "Step time")


def test_a_lone_point_is_drawn_and_a_p99_past_the_last_bucket_says_so(live, served):
    page = live(alone(steps=1))
    served.recording = alone(steps=1, more=[(SORT[0], calls(100, 2.5))])
    expect(legend(page, "Op latency").last).to_have_text("p99over 1 s")
    assert has_ink(page, "Step time")


def test_unlike_rates_have_a_chart_each_and_a_restart_while_paused_clears_them(live, served):
    page = live(alone(more=[sync(0.01)]))
    served.recording = alone(steps=200, more=[sync(0.01, steps=200)])
    for name in ("Ops", "Steps", "Syncs"):
        expect(legend(page, f"{name} per second")).to_have_count(1)
    page.get_by_role("button", name="Pause").click()
    # The new run is older than the last one seen, and has done less.
    served.recording = host({"": part(5)}, program="next.py", started=STARTED + 1, seconds=161.0)
    expect(page.locator("h1")).to_have_text("train.py")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("h1")).to_have_text("next.py")
    expect(legend(page, "Ops per second")).to_have_text("ops0")
    expect(page.get_by_label("Steps per second")).to_be_hidden()


def test_with_no_steps_totals_are_called_totals_and_the_page_says_why_it_has_no_breakdown(show):
    bare = part()._replace(rows=dict([sync(0.1)]), history=())
    page = show(host({"": bare}, probe="python"))
    expect(page.locator(".verdict")).to_contain_text("only the native probe measures it")
    expect(page.get_by_label("Lines at fault")).to_contain_text("by their cost in all")
    expect(page.get_by_label("Flame graph")).to_be_hidden()


def test_a_lost_endpoint_is_not_taken_for_an_ending(live, served):
    page = live(host())
    served.endpoint.close()
    expect(page.get_by_role("status")).to_contain_text("The program does not answer. What happened")
    expect(tile(page, "Steps")).to_have_text("100")


def test_top_shows_a_hung_job_at_rest(served):
    served.recording = alone(more=[SORT])
    text = succeed(*OBSRT, "top", served.url, timeout=60).stdout
    assert text.startswith("train.py is running") and "A step takes 100 ms" in text
    assert "each second: 0.0 ops, 0.0 steps" in text and "over 1 s" in text
    assert 60 <= float(text.partition("(the last ")[2].split()[0]) < 120


def test_a_stranger_gets_no_source_path_message_or_stack():
    ending = Ending("raised", "KeyError", "a password")
    recording = host({"": part(more=[sync(0.01)], name="inner")}, endings=(ending,))
    data = routes(lambda: recording, bool)[DATA_PATH].body
    for secret in (b"loss.backward()", b"loss.item()", b"a password", b"inner (_tensor.py"):
        assert secret in data(lambda: True) and secret not in data(lambda: False)
    assert b"train.py:7" in data(lambda: False) and b"/work/" not in data(lambda: False)


def test_a_long_history_is_thinned_and_keeps_its_longest_step():
    steps, *_ = charts(analyse(alone(steps=2000, pause=lambda step: 2.9 * (step == 777))))
    assert len(steps.times) <= MAX_POINTS and max(steps.lines["longest"]) == pytest.approx(3.0)
