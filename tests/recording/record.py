"""Records the syncs, copies and memory peaks of a real GPU, for the simulated ones to be held to.

    python tests/recording/record.py

It writes recording.json beside itself. obsrt takes no part in the counting.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import torch
from observing import Seen, observe
from samples import entry_names, samples_of

RECORDING = Path(__file__).with_name("recording.json")
TOTAL_SECONDS, PEAKS_SECONDS, ENTRY_SECONDS = 540, 150, 60
WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))


class Worker:
    """A process for the GPU's work. A failed kernel spoils its context, so it is replaced."""

    def __init__(self) -> None:
        self._pool: Pool | None = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1)
        try:
            return self._pool.apply_async(function, args).get(seconds)
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()
        self._pool = None


def record_entry(name: str, device: str) -> dict[str, list[int]]:
    """By sample, without trailing zeros. A sample that the device refuses is left out."""
    warnings.simplefilter("ignore")
    runs = {}
    for key, prepare in samples_of(name).items():
        with contextlib.suppress(Exception):
            prepare(device)()  # the first call loads libraries and compiles
            runs[key] = prepare(device)
    seen = observe(runs, device)
    return {key: _trimmed(list(counts)) for key, counts in seen.items()}


def _trimmed(counts: list[int]) -> list[int]:
    while counts and not counts[-1]:
        counts.pop()
    return counts


def record_counts(names: Sequence[str], device: str, deadline: float) -> dict[str, Any]:
    counts, missing, left = {}, {}, deque(names)

    def work() -> None:
        with contextlib.closing(Worker()) as worker, contextlib.suppress(IndexError):
            while name := left.popleft():
                if (seconds := min(ENTRY_SECONDS, deadline - time.monotonic())) <= 0:
                    missing[name] = "time ran out"
                    continue
                try:
                    counts[name] = worker.call(seconds, record_entry, name, device)
                except Exception as error:
                    missing[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
                    print(f"{name}: {missing[name]}", file=sys.stderr)
                    if name == names[0]:
                        left.clear()
                        raise  # it is the machine, and not the op
                if len(left) % 100 == 0:
                    print(f"{len(left)} of {len(names)} are left", file=sys.stderr)

    with ThreadPoolExecutor(WORKERS) as pool:
        for each in [pool.submit(work) for _ in range(WORKERS)]:
            each.result()
    return {
        "columns": Seen._fields,
        "counts": {name: counts[name] for name in names if name in counts},
        "missing": missing,
    }


def measure_peaks() -> dict[str, int]:
    import peaks

    return peaks.measure()


def as_text(recording: dict[str, Any]) -> str:
    """JSON with one op on each line."""

    def lines(table: dict[str, Any], text: Callable[[Any], str]) -> str:
        return "{\n" + ",\n".join(f"{json.dumps(k)}:{text(v)}" for k, v in table.items()) + "\n}"

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    return (
        lines(recording, lambda x: lines(x, compact) if isinstance(x, dict) else compact(x)) + "\n"
    )


def record(
    names: Sequence[str], device: str, path: Path, measure: Callable[[], dict[str, int]]
) -> dict[str, Any]:
    deadline = time.monotonic() + TOTAL_SECONDS
    with contextlib.closing(Worker()) as worker:
        peaks = worker.call(PEAKS_SECONDS, measure)
    recording = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "peaks": peaks,
        **record_counts(names, device, deadline),
    }
    path.write_text(as_text(recording))
    return recording


def main() -> None:
    if not torch.cuda.is_available() or torch._C._get_privateuse1_backend_name() == "sim":
        sys.exit("The recorder needs a real GPU and a CUDA build of torch. Nothing was written.")
    recording = record(entry_names(), "cuda", RECORDING, measure_peaks)
    samples = sum(map(len, recording["counts"].values()))
    print(f"{RECORDING}: {samples} samples; {len(recording['missing'])} ops are missing")


if __name__ == "__main__":
    main()
