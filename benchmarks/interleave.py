"""Times variants of the same work in shuffled rounds, and compares them round by round."""

import gc
import random
import statistics
import time


def interleave(arms, rounds, seed=0, warm=True):
    """`arms` maps a name to a context manager factory that yields the function to time."""
    shuffle = random.Random(seed).shuffle
    seconds = {name: [] for name in arms}
    for _ in range(rounds):
        order = list(arms)
        shuffle(order)
        for name in order:
            with arms[name]() as work:
                if warm:
                    work()  # refills the caches that the previous arm evicted
                gc.disable()
                started = time.perf_counter()
                work()
                seconds[name].append(time.perf_counter() - started)
                gc.enable()
    return seconds


def ratio(seconds, baseline):
    """The median of the per-round ratios, with its 95% bootstrap interval."""
    ratios = [a / b for a, b in zip(seconds, baseline, strict=True)]
    draw = random.Random(0).choices
    medians = sorted(statistics.median(draw(ratios, k=len(ratios))) for _ in range(1000))
    return f"{statistics.median(ratios):.3f} ({medians[25]:.3f} to {medians[974]:.3f})"
