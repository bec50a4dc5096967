"""A non_blocking download that is read with no wait between."""

import threading

import pytest
import torch
from counts import sample
from finding import findings

import obsrt


@pytest.fixture
def early(gpu):
    """The early reads of what is done with a download."""

    def early(use):
        with obsrt.start(port=None, probe="native") as session:
            host = torch.ones(4, 4, device=gpu).to("cpu", non_blocking=True)
            use(host)
        found = [each for each in findings(session) if each.kind == "early_read"]
        assert sample(session.scrape(), "obsrt_all_early_reads_total") == len(found)
        return found

    return early


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum(),
        lambda x: x[1, 2].item(),
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x.double(),
        lambda x: x.mul_(2),
        lambda x: torch.cat([torch.ones(1, 4), x]),
    ],
)
def test_a_read_is_named_with_its_download(early, read):
    (finding,) = early(read)
    assert finding.site.line == read.__code__.co_firstlineno
    assert "non_blocking copy from test_early_reads.py" in finding.detail


def recorded():
    event = torch.cuda.Event()
    event.record()
    return event


def polled():
    event = recorded()
    assert any(event.query() for _ in range(10**7))


def elsewhere():
    thread = threading.Thread(target=recorded().synchronize)
    thread.start()
    thread.join(60)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: torch.cuda.synchronize(),
        lambda: recorded().synchronize(),
        lambda: torch.ones((), device="cuda").item(),
        polled,
        elsewhere,
    ],
)
def test_any_wait_makes_the_read_safe(early, wait):
    assert early(lambda x: (wait(), x.sum())) == []


def test_a_view_a_shape_and_an_upload_read_nothing(early):
    def use(x):
        x.detach().view(-1)[:2], x.float(), torch.empty_like(x), x.is_pinned(), x.t()
        x.to("cuda", non_blocking=True)

    assert early(use) == []


def test_another_part_of_the_buffer_and_pageable_memory_may_be_read(early):
    def use(_):
        pinned, pageable = torch.zeros(2, 4).pin_memory(), torch.zeros(4)
        for target in (pageable, pinned[1]):
            target.copy_(torch.ones(4, device="cuda"), non_blocking=True)
        pinned[0].sum(), pageable.sum()

    assert early(use) == []


def test_a_download_that_blocked_is_a_wait_for_the_earlier_ones(early):
    def use(x):
        torch.zeros(4).copy_(torch.ones(4, device="cuda"), non_blocking=True).sum(), x.sum()

    assert early(use) == []
