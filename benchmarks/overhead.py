"""Compares bare PyTorch, both probes and torch.profiler in one interleaved run."""

import argparse
import contextlib
import functools
import statistics

import torch
import workloads
from interleave import interleave, ratio

import obsrt
from obsrt.text import duration

WATCHERS = {
    "bare": contextlib.nullcontext,
    "native": functools.partial(obsrt.start, port=None, probe="native"),
    "python": functools.partial(obsrt.start, port=None, probe="python"),
    "profiler": torch.profiler.profile,
}


def measure(unit, device, watchers, rounds):
    def work():
        unit()
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)

    @contextlib.contextmanager
    def arm(watcher):
        with WATCHERS[watcher]() as session:
            yield work
            if isinstance(session, obsrt.Session) and not session.snapshot().ops:
                raise SystemExit(f"the {watcher} probe counted nothing")

    return interleave({name: functools.partial(arm, name) for name in ["bare", *watchers]}, rounds)


def main():
    known = {w.__name__: w for w in workloads.ON_ANY_DEVICE + workloads.ON_AN_ACCELERATOR}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0 or cuda:0")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--work", nargs="+", choices=known)
    parser.add_argument("--watchers", nargs="+", choices=WATCHERS, default=list(WATCHERS)[1:])
    args = parser.parse_args()

    torch.set_num_threads(1)
    if args.device.startswith("sim"):
        obsrt.start(port=None, simulate_gpus=1).stop()  # the device stays
    default = list(known)[: len(workloads.ON_ANY_DEVICE) if args.device == "cpu" else None]
    print(f"torch {torch.__version__}, {args.device}, one thread, {args.rounds} rounds\n")
    print("| work | bare |", " | ".join(args.watchers), "|")
    print("|---" * (2 + len(args.watchers)) + "|")
    for name in args.work or default:
        unit = known[name](args.device)
        seconds = measure(unit, args.device, args.watchers, args.rounds)
        bare = duration(statistics.median(seconds["bare"]) / unit.calls)
        ratios = (ratio(seconds[watcher], seconds["bare"]) for watcher in args.watchers)
        print(f"| {name} | {bare} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()
