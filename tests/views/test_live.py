"""The live page in Chromium, and `obsrt top` on a terminal."""

import http.client
import os
import pty
import signal

import pytest
import torch
from playwright.sync_api import expect
from processes import OBSRT, background, free_port, run, succeed

import obsrt

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J.py"


@pytest.fixture
def session(gpu):
    with obsrt.start(port=0, policy="warn") as session:
        device, host = torch.ones(256, device=gpu), torch.ones(256)
        for _ in range(3):
            (device + host).sum().item()
        exec(compile("device * host", HOSTILE, "exec"))
        yield session


def home(session):
    return session.url.removesuffix("metrics")


def column(page, table, index):
    return page.locator(f'table[aria-label="{table}"] td:nth-child({index})')


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize(("scheme", "ink"), [("light", "28, 33, 40"), ("dark", "228, 232, 238")])
def test_the_page_shows_the_program_with_no_console_errors(visit, session, scheme, ink, width):
    page = visit(home(session), width, color_scheme=scheme)
    expect(page.locator(".tiles div", has_text="Placement warnings")).to_contain_text("4")
    for site in ("test_live.py:", HOSTILE.replace("\x1b", r"\x1b")):
        expect(page.get_by_label("Lines at fault")).to_contain_text(site)
    expect(page.get_by_label("Syncs", exact=True)).to_contain_text("(device + host).sum().item()")
    expect(column(page, "Copies", 5)).to_have_text(["3 KiB", "1 KiB"])
    rate = page.get_by_label("Ops per second").locator(".u-value").last
    expect(rate).to_have_text("0")  # once it has two readings
    expect(page.locator("body")).to_have_css("color", f"rgb({ink})")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert all(url.startswith(home(session)) for url in page.asked_for)
    assert page.problems == []


def test_a_table_keeps_its_order_while_it_updates(visit, session):
    page = visit(home(session))
    by_name = page.get_by_label("Ops", exact=True).get_by_role("button", name="Op")
    by_name.click()
    names = [f"aten::{name}" for name in ("add", "item", "mul", "ones", "ones", "sum")]
    expect(column(page, "Ops", 1)).to_have_text(names)
    by_name.click()
    torch.zeros(1)
    expect(column(page, "Ops", 1)).to_have_text(["aten::zeros", *reversed(names)])


def test_the_page_says_when_the_program_is_gone_and_keeps_its_figures(visit, session):
    page = visit(home(session))
    expect(page.get_by_role("status")).to_have_text("Live")
    session.stop()
    expect(page.get_by_role("status")).to_have_text("Ended")
    expect(page.locator(".headline")).to_contain_text("stopped obsrt, and may still be running")
    expect(column(page, "Ops", 1)).to_have_count(6)


@pytest.mark.parametrize(("name", "shown"), [("localhost", True), ("trainer.example", False)])
def test_source_text_goes_only_to_a_local_request(session, name, shown):
    connection = http.client.HTTPConnection("127.0.0.1", session.port)
    connection.request("GET", "/live.json", headers={"Host": name})
    body = connection.getresponse().read()
    connection.close()
    assert b"test_live.py:" in body
    assert (b"device + host" in body) == shown


def test_top_prints_the_same_as_text(session):
    text = succeed(*OBSRT, "top", session.url).stdout
    assert "(device + host).sum().item()" in text and "3 KiB" in text
    assert "\x1b" not in text and "\\x1b[2J.py:1" in text


def test_top_redraws_a_terminal_and_leaves_it_on_ctrl_c(session, tmp_path):
    screen, terminal = pty.openpty()
    with background(*OBSRT, "top", session.url, log=tmp_path / "log", stdout=terminal) as top:
        seen = b""
        while seen.count(b"each second") < 2:
            seen += os.read(screen, 65536)
        top.send_signal(signal.SIGINT)
        assert top.wait(60) == 0
        while not seen.endswith(b"\x1b[?1049l"):
            seen += os.read(screen, 65536)
    os.close(screen), os.close(terminal)


def test_top_says_when_nothing_answers():
    result = run(*OBSRT, "top", f"127.0.0.1:{free_port()}")
    assert result.returncode == 2 and "cannot reach" in result.stderr
