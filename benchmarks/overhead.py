"""Compares bare PyTorch, both probes and their peers in one interleaved run, under scrapes."""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import time

import torch
import workloads
from interleave import interleave, ratio
from prometheus_client import Histogram
from torch.utils._python_dispatch import TorchDispatchMode

import obsrt
from obsrt.base.config import load_settings
from obsrt.base.text import duration
from obsrt.hub.link.address import Role

# A session is slower for its first 0.1 s, which a program pays once and a round would pay anew.
SETTLING_SECONDS = 0.25

# Starting a hub for each round would be what is measured, so each session joins this one.
SCRAPED_JOB = """
import select, sys, urllib.request, obsrt
session = obsrt.current_session()
print(session._member.address, flush=True)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while not select.select([sys.stdin], [], [], 5)[0]:
    opener.open(session.url).read()
"""


class TimingMode(TorchDispatchMode):
    histogram = Histogram("op_seconds", "", ["op"], registry=None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        started = time.perf_counter()
        result = op(*args, **kwargs or {})
        self.histogram.labels(op._name).observe(time.perf_counter() - started)
        return result


def session(hub, **settings):
    return obsrt.Session(load_settings(settings), role=Role(hub, is_child=True))


WATCHERS = {
    "bare": contextlib.nullcontext,
    "explicit": functools.partial(session, probe="native"),
    "warn": functools.partial(session, probe="native", policy="warn"),
    "python": functools.partial(session, probe="python"),
    "profiler": lambda hub: torch.profiler.profile(),
    "mode": lambda hub: TimingMode(),
    "numerics": functools.partial(session, probe="native", check_numerics=True),
    "anomaly": lambda hub: torch.autograd.set_detect_anomaly(True),
}


def descend(depth, unit):
    return descend(depth - 1, unit) if depth > 1 else unit()


def measure(unit, device, watchers, rounds, depth):
    def work():
        descend(depth, unit)
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)

    @contextlib.contextmanager
    def arm(watcher):
        with WATCHERS[watcher](hub) as watching:
            settled = time.perf_counter() + SETTLING_SECONDS
            while time.perf_counter() < settled:
                work()
            yield work
            if isinstance(watching, obsrt.Session) and not (
                watching.snapshot().ops or watching.snapshot().syncs
            ):
                raise SystemExit(f"{watcher} counted nothing")

    command = [sys.executable, "-m", "obsrt", "run", "--port=0", "--summary=off", "--", "-c"]
    with subprocess.Popen(
        [*command, SCRAPED_JOB], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        hub = job.stdout.readline().decode().strip()
        arms = {x: functools.partial(arm, x) for x in ["bare", *watchers]}
        return interleave(arms, rounds, warm=False)


def main():
    kinds = [workloads.ON_ANY_DEVICE, workloads.ON_AN_ACCELERATOR, workloads.ON_CUDA]
    known = {each.__name__: each for kind in kinds for each in kind}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0 or cuda:0")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--depth", type=int, default=20, help="Python frames above the work.")
    parser.add_argument("--work", nargs="+", choices=known)
    parser.add_argument("--watchers", nargs="+", choices=WATCHERS, default=list(WATCHERS)[1:-2])
    args = parser.parse_args()

    torch.set_num_threads(1)
    if args.device.startswith("sim"):
        obsrt.start(port=None, simulate_gpus=1).stop()  # the device stays
    suited = kinds[: 1 + ["cpu", "sim", "cuda"].index(args.device.partition(":")[0])]
    default = [each.__name__ for kind in suited for each in workloads.available(kind)]
    print(f"torch {torch.__version__}, {args.device}, one thread, {args.rounds} rounds\n")
    print("| work | bare |", " | ".join(args.watchers), "|")
    print("|---" * (2 + len(args.watchers)) + "|")
    for name in args.work or default:
        unit = known[name](args.device)
        seconds = measure(unit, args.device, args.watchers, args.rounds, args.depth)
        bare = duration(statistics.median(seconds["bare"]) / unit.calls)
        ratios = (ratio(seconds[watcher], seconds["bare"]) for watcher in args.watchers)
        print(f"| {name} | {bare} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()
