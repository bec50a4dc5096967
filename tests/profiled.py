"""Holds the anatomy's modules against a full `torch.profiler` record of the same steps."""

import contextlib
import time
from collections import Counter

import pytest
import torch
from finding import anatomy

import obsrt

MARK = "module "


@contextlib.contextmanager
def _marked(model):
    ranges, hooks = [], []

    def enter(module, inputs):
        ranges.append(torch.profiler.record_function(MARK + type(module).__name__).__enter__())

    for module in model.modules():
        hooks.append(module.register_forward_pre_hook(enter))
        hooks.append(module.register_forward_hook(lambda *_: ranges.pop().__exit__(*[None] * 3)))
    yield
    for each in hooks:
        each.remove()


def _enclosing(event):
    while (event := event.cpu_parent) and not event.name.startswith(MARK):
        pass
    return event and event.name.removeprefix(MARK)


def profilers_shares(profile, seconds):
    shares, kinds, last = Counter(), {}, None
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        share = event.time_range.elapsed_us() / 1e6 / seconds
        if event.name.startswith(MARK):
            shares[event.name.removeprefix(MARK), "forward"] += share
            shares[_enclosing(event), "forward"] -= share
        elif event.name.startswith("autograd::engine::evaluate_function"):
            last = last if "AccumulateGrad" in event.name else kinds.get(event.sequence_nr)
            shares[last, "backward"] += share
        elif event.sequence_nr >= 0 and event.name.startswith("aten::"):
            kinds[event.sequence_nr] = _enclosing(event)
    return shares


def obsrts_shares(session):
    found, shares = anatomy(session), Counter()
    for row in found["modules"]:
        for phase in ("forward", "backward"):
            shares[row["kind"], phase] += row[f"{phase}_seconds"] / found["seconds"]
    return shares


def compare_modules(model, loss, steps):
    """The five heaviest kinds, forward and backward, as shares of a step. `-s` shows them."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    step()
    # Both watch the same steps, since page faults move shares by ten points from run to run.
    with (
        _marked(model),
        torch.profiler.profile() as profile,
        obsrt.start(port=None, probe="native") as session,
    ):
        started = time.perf_counter()
        for _ in range(steps):
            step()
        seconds = time.perf_counter() - started
    expected, found = profilers_shares(profile, seconds), obsrts_shares(session)
    kinds = {kind for kind, _ in expected if kind}
    heaviest = sorted(kinds, key=lambda x: -expected[x, "forward"] - expected[x, "backward"])[:5]
    keys = [(kind, phase) for kind in heaviest for phase in ("forward", "backward")]
    for key in keys:
        print(*key, f"profiler {expected[key]:.1%}, obsrt {found[key]:.1%}")
    assert len(keys) == 10 and sum(expected[key] for key in keys) > 0.5
    assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], abs=0.05)
