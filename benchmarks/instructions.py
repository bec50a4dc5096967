"""Counts instructions with callgrind: before obsrt has ever started, while it runs, and after.

The counts repeat to within 0.3%, and do not show cache misses. The anatomy is off, since it samples
by the clock, which Valgrind distorts.
"""

import ctypes
import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SHIM = """
#include <valgrind/callgrind.h>
void begin(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void end(const char* name) { CALLGRIND_DUMP_STATS_AT(name); }
"""
WORK = ("tiny_add", "view", "tiny_add_on_8_threads", "small_transformer_step")
STAGES = ("bare", "explicit", "warn", "stopped")
# The anatomy samples by the clock, and so dozens of times too often under Valgrind.
SETTINGS = {"port": None, "anatomy": "off"}
# Left out, because their counts vary by several percent with the state of the heap.
ALLOCATORS = ("malloc", "posix_memalign", "free")


def count(shim):
    import torch
    import workloads

    import obsrt

    torch.set_num_threads(1)
    units, callgrind = {name: getattr(workloads, name)("cpu") for name in WORK}, ctypes.CDLL(shim)
    gc.disable()
    for stage in STAGES:
        session = stage in ("explicit", "warn") and obsrt.start(policy=stage, **SETTINGS)
        for name, unit in units.items():
            unit()
            callgrind.begin(), unit(), callgrind.end(f"{name}/{stage}".encode())
        if session:
            session.stop()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        shim = f"{scratch}/shim.so"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", shim], input=SHIM.encode(), check=True)
        options = [
            "--tool=callgrind",
            "-q",
            "--instr-atstart=no",
            *(f"--toggle-collect={name}" for name in ALLOCATORS),
            "--collect-atstart=yes",
            f"--callgrind-out-file={scratch}/out",
        ]
        subprocess.run(["valgrind", *options, sys.executable, __file__, shim], check=True)
        pattern = re.compile(r"Client Request: (\S+).*?^summary: (\d+)", re.DOTALL | re.MULTILINE)
        counts = dict(
            pattern.search(each.read_text()).groups() for each in Path(scratch).glob("out.*")
        )
    print("| work |", " | ".join(STAGES[1:]), "|")
    for name in WORK:
        bare, *others = (int(counts[f"{name}/{stage}"]) for stage in STAGES)
        print(f"| {name} |", " | ".join(f"{each / bare:.3f}" for each in others), "|")


if __name__ == "__main__":
    count(sys.argv[1]) if sys.argv[1:] else main()
