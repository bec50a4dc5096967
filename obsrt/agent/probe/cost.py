"""Measures what the probe adds to one op on this machine, for the estimate of its own cost."""

from time import perf_counter

import torch

from obsrt.agent.probe import keys

_BUDGET_SECONDS = 0.004
_CALLS = 50
_LEAST_ROUNDS = 5  # on a busy host, one that loses the CPU can use up the budget
_LEAST_SECONDS = 10e-9  # two readings of the clock, for when noise hides the difference


def seconds_per_op() -> float:
    """The probe must be active. With every cache warm, this is the least that an op pays."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        keys.set_watched(False)
        view = torch.empty(1, device="cpu").t
        best = {False: 1.0, True: 1.0}
        deadline, rounds = perf_counter() + _BUDGET_SECONDS, 0
        while perf_counter() < deadline or rounds < _LEAST_ROUNDS:
            rounds += 1
            for watched in best:
                keys.set_watched(watched)
                view()
                started = perf_counter()
                for _ in range(_CALLS):
                    view()
                best[watched] = min(best[watched], perf_counter() - started)
        keys.set_watched(False)
    return max(_LEAST_SECONDS, (best[True] - best[False]) / _CALLS)
