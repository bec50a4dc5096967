"""What is said of ranks that stand still in ways that a CPU and gloo do not bring about."""

import pytest

from obsrt.analysis.stall import explain
from obsrt.hub.collect.stalls import limit_of
from obsrt.record.figures import Waiting
from obsrt.record.keys import GroupKey, Site, UnderWayKey
from obsrt.record.process_state import ProcessState, Standstill
from obsrt.record.stack_buffer import Thread

LINE = Site("train.py", 7, "main")


def rank(number, waits_in=None, started=None, activity="python", is_marked=True, is_busy=False):
    """Of two. `started` has the collectives that it has entered, by their group."""
    started = started or {"0": 5 if waits_in else 4}
    under_way = {UnderWayKey("all_reduce", waits_in, LINE, "0-1"): Waiting(5, 200.0)}
    return ProcessState(
        pid=100 + number,
        parent=1,
        rank=str(number),
        site=LINE,
        is_working=is_marked,
        is_busy=is_busy,
        threads=(Thread("main", "other", activity, is_marked, "", (), (LINE,)),),
        steps=3,
        started=tuple((GroupKey(name, "0-1"), count) for name, count in started.items()),
        under_way=tuple(under_way.items()) if waits_in else (),
    )


@pytest.mark.parametrize(
    ("ranks", "ended", "title", "is_certain"),
    [
        ([rank(0, "0")], {"1"}, "Rank 1 has ended, and others still wait", True),
        ([rank(0, "0"), rank(1, "0")], (), "A collective does not end", False),
        ([rank(0, "0"), rank(1, is_busy=True)], (), "The others wait for rank 1", False),
        ([rank(0, activity="syncs", is_busy=True)], (), "A wait does not end", False),
        (
            [rank(0, "0", {"0": 5, "1": 4}), rank(1, "1", {"0": 4, "1": 5})],
            (),
            "Ranks wait for each other",
            True,
        ),
    ],
)
def test_a_stall_is_certain_only_if_slow_work_cannot_explain_it(ranks, ended, title, is_certain):
    stall = explain(Standstill(ranks, ended, 200.0))
    assert (*stall.cause, stall.is_certain) == (title, LINE, is_certain)


@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_servers_ranks_may_wait_for_the_one_that_takes_requests(is_in_step):
    ranks = rank(0, is_marked=False), rank(1, "0", is_marked=is_in_step)
    assert explain(Standstill(ranks, (), 200.0)) is None


def test_the_default_limit_follows_the_usual_step_within_bounds():
    assert [limit_of("auto", step) for step in (0.1, 20, 100)] == [120, 200, 300]
    assert limit_of(7.0, 100) == 7
