"""One merge, before any analysis; and what saving and loading must not change."""

import dataclasses
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import ITEM, PAUSE, REDUCE, STARTED, calls, host, part, tally

from obsrt.analysis.report import analyse
from obsrt.base.errors import ObsrtError
from obsrt.record import keys as k
from obsrt.record.figures import Waiting
from obsrt.record.process_state import ProcessState, Standstill
from obsrt.record.recording import Ending, merge
from obsrt.views import report_file
from obsrt.views.metrics.collector import render
from obsrt.views.modelling import model_of
from obsrt.views.page.document import frozen_page
from obsrt.views.terminal import screen, summary

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def waiting(rank, collective, site=REDUCE):
    """In the fifth collective of four ranks."""
    key = k.UnderWayKey(collective, "0", site, "0-3")
    started = ((k.GroupKey("0", "0-3"), 5),)
    return ProcessState(
        9, 1, rank, 20, site, (), started, ((key, Waiting(5, 30.0)),), has_loop=True
    )


@st.composite
def hosts(draw):
    """Their ranks may overlap, and their names hold anything that a file's may."""
    number, text = draw(st.integers(0, 4)), draw(st.sampled_from(["a", "\udcff\x1b", "</script>"]))
    parts = {}
    for rank in draw(st.sets(st.sampled_from(["", "0", "1", "2", "3"]), min_size=1, max_size=3)):
        steps, pause = draw(st.sampled_from([0, 3, 25])), draw(st.sampled_from([0, 0.006, 0.9]))
        odd = k.Site(text, 1, text, ITEM)
        tables = [
            (("syncs", k.SyncKey("aten::item", "cuda:0", odd)), tally(25, 0.01)),
            (("signs", k.SignKey(k.Sign.UNPINNED, ITEM)), tally(25, 0, 2**20)),
            (
                ("nonfinite", k.NonfiniteKey("aten::log", PAUSE, "", 7, False, 1, "finite")),
                tally(1),
            ),
            (("set_up_ops", k.OpKey("aten::add", "cpu")), calls(5, 1e-5)),
        ]
        more = draw(st.lists(st.sampled_from(tables), max_size=3))
        parts[rank] = part(steps, lambda step, x=pause: x * (step > 9), 0.9 - pause, more, text)
    states = tuple(waiting(x, draw(st.sampled_from(["barrier", "all_reduce"]))) for x in parts if x)
    how = draw(st.sampled_from(["exited", "raised", "vanished"]))
    # Two readings of one host differ in their length.
    seconds = draw(st.integers(1, 10**6))
    return host(
        parts,
        f"h{number}",
        started=STARTED + number // 2,
        seconds=float(seconds),
        ended=draw(st.sampled_from([None, STARTED + seconds])),
        endings=(Ending(how, "KeyError", text, max(parts), STARTED + number),),
        standstills=(Standstill(states, (), 30.0, is_stall=draw(st.booleans())),) * bool(states),
    )


several = st.lists(hosts(), min_size=1, max_size=4, unique_by=lambda x: x.recorded[0].seconds)


def views(recording):
    report = analyse(recording)
    model = model_of(report)
    drawn = summary(model, findings=None), screen(model, None, 9, 80), frozen_page([model])
    return *drawn, report_file.dumps(report, recording)


@SEEDED
@given(several, st.data())
def test_merging_ignores_order_grouping_and_repeats(recordings, data):
    shuffled = data.draw(st.permutations([*recordings, recordings[0]]))
    cut = data.draw(st.integers(1, len(shuffled) - 1))
    grouped = merge([merge(shuffled[:cut]), merge(shuffled[cut:])])
    chained = functools.reduce(lambda a, b: merge([b, a]), shuffled)
    assert views(grouped) == views(chained) == views(merge(recordings))


@SEEDED
@given(several)
def test_saving_and_loading_change_no_view(tmp_path_factory, recordings):
    paths = [tmp_path_factory.getbasetemp() / f"{i}.json" for i in range(len(recordings))]
    for path, each in zip(paths, recordings, strict=True):
        path.write_text(report_file.dumps(analyse(each), each))
        assert model_of(report_file.load(str(path))) == model_of(analyse(each))
    ((_, loaded),) = report_file.load_merged(list(map(str, paths)))
    assert views(loaded.recording) == views(merge(recordings))


def job(*pauses):
    """A host for each list. Every rank waits for the slowest."""
    longest, ranks = max(map(max, pauses)), map(str, range(99))
    return merge(
        host({next(ranks): part(20, lambda _, x=x: x, longest - x + 1e-3) for x in own}, f"h{i}")
        for i, own in enumerate(pauses, 1)
    )


@pytest.mark.parametrize(
    ("pauses", "title", "who", "seconds"),
    [
        (
            ([0, 0.006, *[0] * 6], [0, 0.9, *[0] * 6]),
            "One rank",
            "rank 9, on h2, works 900 ms",
            0.9,
        ),
        (([0, 0], [0.3, 0.3]), "One host", "ranks 2, 3, all on h2, work 300 ms", 0.3),
        (([0, 0], [0.3] * 6), "One host", "ranks 2-7, all on h2, work 300 ms", 0.3),
        (([0, 0.3, 0], [0.3, 0, 0]), "Some ranks", "ranks 1, 3, on h1, h2, work 300 ms", 0.3),
        (([0, 0.3, 0, 0],), "One rank", "rank 1 works 300 ms", 0.3),
    ],
)
def test_stragglers_are_found_among_all_hosts(pauses, title, who, seconds):
    first, *rest = analyse(job(*pauses)).findings
    assert first.title.startswith(title) and first.detail.startswith(who)
    assert (first.site, first.seconds) == (PAUSE.label, pytest.approx(seconds))
    assert not {"straggler", PAUSE.label} & {x for each in rest for x in (each.kind, each.site)}


def test_even_ranks_have_no_straggler():
    assert "straggler" not in [each.kind for each in analyse(job([0.1] * 2, [0.1] * 2)).findings]


@pytest.mark.parametrize("noticed", [(), ("h1",), ("h2",), ("h1", "h2")])
def test_a_hang_names_the_odd_rank_of_the_whole_job_whichever_host_noticed(noticed):
    states = {
        "h1": (waiting("0", "barrier"), waiting("1", "barrier")),
        "h2": (waiting("2", "barrier"), waiting("3", "all_reduce", ITEM)),
    }
    whole = merge(
        host(
            {each.rank: part(20) for each in own},
            name,
            standstills=(Standstill(own, (), 30.0, is_stall=name in noticed),),
        )
        for name, own in states.items()
    )
    (stall,) = [each for each in analyse(whole).findings if each.kind == "stall"]
    assert (stall.ranks, stall.site) == (("3",), ITEM.label)
    assert "ranks 0-2 wait in barrier" in stall.detail


def test_the_rank_that_made_a_nan_comes_before_those_that_it_reached():
    def rank(site, why):
        key = k.NonfiniteKey("aten::log", site, "", 7, False, 1, why)
        return part(more=[(("nonfinite", key), tally(1))])

    whole = merge([host({"0": rank(ITEM, "given")}), host({"1": rank(PAUSE, "finite")}, "h2")])
    assert [(x.ranks, x.line) for x in analyse(whole).findings[:2]] == [(("1",), 6), (("0",), 7)]


def test_a_rank_in_two_files_counts_once_as_it_was_last():
    early, late = host({"0": part(10), "1": part(10)}), host({"1": part(30)}, started=STARTED + 9)
    report = analyse(merge([late, early]))
    assert [(each.rank, each.steps) for each in report.ranks] == [("0", 10), ("1", 30)]
    assert (report.steps, report.job_steps) == (40, 30)
    assert b'obsrt_step_duration_seconds_count{rank="1",run="run"} 30' in render(
        merge([late, early]).snapshot
    )


def test_hosts_are_averaged_by_their_steps():
    whole = merge([host({"0": part(30)}), host({"1": part(10, lambda _: 0.4)}, "h2")])
    anatomy = json.loads(report_file.dumps(analyse(whole), whole))["anatomy"]
    assert anatomy["seconds"] == pytest.approx(0.2)
    assert (anatomy["lines"][0]["line"], anatomy["lines"][0]["seconds"]) == (6, pytest.approx(0.1))


def test_runs_with_other_buckets_are_refused():
    other = dataclasses.replace(host().recorded[0], buckets=(1.0,), pid=2)
    with pytest.raises(ObsrtError, match="different buckets"):
        merge([host(), dataclasses.replace(host(), recorded=(other,))])
