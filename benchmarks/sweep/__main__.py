"""Runs the architectures of transformers, diffusers and timm on a simulated GPU, against the CPU.

Exits with 1 if one that runs on the CPU fails or differs there. Four do so under autocast:

- fnet and autoformer pass bfloat16 to an FFT. CUDA takes that from torch 2.14, but the simulator
  has only the CPU's FFT.
- yoso's own backward multiplies float32 by a bfloat16 gradient.
- UNetMotionModel normalizes groups of two values, and is 16% off where 5.3% is allowed.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from results import LIBRARIES, Results

WORKER = Path(__file__).with_name("worker.py")


def summarize(library: str, results: Results, names: list[str]) -> tuple[str, list[str]]:
    """A row of the table, and a line for each stage that went wrong."""
    ran = [name for name in names if "attempt" in results.read("cpu", name)]
    wrong = {name: results.read("cuda", name)["errors"] for name in ran}
    matched = sum(not errors for errors in wrong.values())
    stages = [stage for name in ran for stage in results.read("cpu", name)["stages"]]
    counts = ", ".join(f"{stage} {stages.count(stage)}" for stage in dict.fromkeys(stages))
    row = f"| {library} {version(library)} | {len(names)} | {len(ran)} | {matched} | {counts} |"
    return row, [
        f"{library}/{name}, {stage}: {error}"
        for name, errors in wrong.items()
        for stage, error in errors.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "libraries", nargs="*", metavar="LIBRARY", help="by default, all that are installed"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these architectures")
    parser.add_argument("--sample", type=int, metavar="N", help="N of each library, at random")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--results", type=Path, help="keep results in this folder, and resume it")
    parser.add_argument("--retry", action="store_true", help="repeat the failed simulated runs")
    parser.add_argument("--limit", type=int, default=300, help="seconds for one architecture")
    options = parser.parse_args()
    installed = [library for library in LIBRARIES if find_spec(library)]
    libraries = options.libraries or installed
    if not libraries or set(libraries) - set(installed):
        parser.error(f"it sweeps {', '.join(LIBRARIES)}; installed are {installed}")

    rows, failures, found = [], [], set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.results or Path(scratch)
        plan = {library: Results(folder, library) for library in libraries}
        for results in plan.values():
            results.ask(only=options.only, sample=options.sample, seed=options.seed)
            if options.retry:
                results.forget_failures()
        for device in ("cpu", "cuda"):
            command = [sys.executable, WORKER, device, folder, str(options.limit), *libraries]
            subprocess.run(command, check=True)
        for library, results in plan.items():
            row, wrong = summarize(library, results, results.chosen())
            rows.append(row)
            failures += wrong
            found.update(results.chosen())
    print("| Library | Architectures | Run on the CPU | Match simulated | Stages compared |")
    print("|---|---|---|---|---|", *rows, "", *failures, sep="\n")
    if unknown := set(options.only or ()) - found:
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
