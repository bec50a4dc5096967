"""Compares ways to run a tiny add, with the native probe on, with bare `torch.add`."""

import argparse
import contextlib
import functools

import torch
from interleave import interleave, ratio

import obsrt

CALLS = 5000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    a, b, ctx = torch.ones(4), torch.ones(4), obsrt.Context()
    op, queued = ctx.op("aten::add"), obsrt.Context(async_execution=True)

    def bare():
        for _ in range(CALLS):
            torch.add(a, b)

    def reused(a, b):
        for _ in range(CALLS):
            op.add_input(a)
            op.add_input(b)
            op.execute()

    def reset():
        for _ in range(CALLS):
            op.reset("aten::add")
            op.add_input(a)
            op.add_input(b)
            op.execute()

    def short_form(ctx):
        for _ in range(CALLS):
            ctx.execute("aten::add", a, b)
        ctx.async_wait()

    @contextlib.contextmanager
    def watched(work):
        with obsrt.start(port=None, probe="native"):
            yield work

    ways = {
        "a reused op": lambda: reused(a, b),
        "a reused op, on handles": lambda: reused(ctx.handle(a), ctx.handle(b)),
        "reset each time": reset,
        "ctx.execute": lambda: short_form(ctx),
        "ctx.execute, async": lambda: short_form(queued),
    }
    arms = {name: functools.partial(watched, work) for name, work in ways.items()}
    seconds = interleave({"bare": lambda: contextlib.nullcontext(bare), **arms}, rounds)
    print("| way | ratio to torch.add |\n|---|---|")
    for name in ways:
        print(f"| {name} | {ratio(seconds[name], seconds['bare'])} |")


if __name__ == "__main__":
    main()
