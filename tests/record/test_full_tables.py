"""What is hot gets into a table that is full, and what finds no room is said."""

import os

import torch
from counts import calls, line, sample, total
from finding import summary

import obsrt
from obsrt.base.settings import Settings
from obsrt.hub.collect.processes import Processes
from obsrt.hub.link.launchers import RankInfo
from obsrt.record import arena
from obsrt.record.keys import MAX_SITE_ROWS, OTHER_SITE, Site, SyncKey
from obsrt.record.ledger import Ledger
from obsrt.record.snapshot import TABLES
from obsrt.record.tables import Admission


def test_a_loop_after_many_cells_is_in_the_summary_which_says_what_was_folded(watch, gpu):
    x = torch.ones((), device=gpu)
    with watch() as session:
        for cell in range(MAX_SITE_ROWS + 200):
            exec(compile("x.item()", f"cell{cell}", "exec"), {"x": x})
        for _ in range(20):
            with obsrt.step():
                x.item()
    text = summary(session)
    assert f"at {line(-2)}  x.item()" in text and "201 events are counted under 'other'" in text
    assert total(session, "syncs") == MAX_SITE_ROWS + 220


def key(number, file="cells.py"):
    return SyncKey("op", "cpu", Site(file, number))


def test_a_hot_line_gets_in_among_any_number_of_warm_ones_and_the_table_stays_small():
    admission, hot, shown = Admission(TABLES["syncs"]), key(1, "loop.py"), set()
    for number in range(30_000):
        shown.update(admission.key_for(key(number)) for _ in range(5))
        if number > 20_000 and number % 50 == 0:
            shown.add(admission.key_for(hot))
    assert hot in shown and len(shown) < MAX_SITE_ROWS + 200


def test_on_the_hub_a_line_gets_in_once_it_is_hot_and_other_never_falls():
    family, ledgers = Processes(), [Ledger(Settings()) for _ in range(2)]
    for ledger in ledgers:
        family.hear(os.getpid(), 0, RankInfo(), descriptor := ledger.arena.renew(share=True))
        os.close(descriptor)
    for number in range(MAX_SITE_ROWS):
        ledgers[0].syncs.row(key(number)).count()
    seen = []
    for _ in range(4):
        ledgers[1].syncs.row(key(1, "loop.py")).count()
        rows = {
            k.site: row[1]
            for (name, k), row in family.by_rank()[""].rows.items()
            if name == "syncs"
        }
        seen.append((rows[OTHER_SITE], rows.get(Site("loop.py", 1))))
    assert seen == [(1, None), (1, 1), (1, 2), (1, 3)]


def test_ops_that_find_no_room_are_counted_under_other_and_said(watch, monkeypatch):
    monkeypatch.setattr(arena, "_REGION_BYTES", (arena.KEY_BYTES, arena.CHUNK, arena.CHUNK))
    with watch() as session:
        for number in range(arena.CHUNK // 64):
            session._ledger.arena.add_row("syncs", key(number), 8)
        for _ in range(3):
            torch.ones(1).erf()
    report = session.report()
    assert calls(session, op="other") == 6 and report["dropped"]["rows"] > 0
    assert "ran out of room" in summary(session)
    assert sample(session.scrape(), "obsrt_dropped_total", what="rows") > 0


def test_steps_whose_record_is_overwritten_are_counted_and_said():
    with obsrt.start(port=None, probe="native") as session:
        for _ in range(arena.STEP_SLOTS + 100):
            with obsrt.step():
                pass
    report = session.report()
    assert (report["steps"], report["dropped"]["steps"]) == (arena.STEP_SLOTS + 100, 100)
    assert "100 steps are counted, but missing from the history" in summary(session)
