"""Peak memory that listing a 500 MB checkpoint and reading one small tensor adds to a process."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

MEASURE = """
import re, sys, torch
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
{}
print((peak() - before) / 1e6)
"""
READER = """
import obsrt
reader = obsrt.CheckpointReader(sys.argv[1])
reader.debug_string(), reader.get_tensor("small")
"""


def added(code, path):
    command = [sys.executable, "-c", MEASURE.format(code), path]
    return f"{float(subprocess.check_output(command)):.0f} MB"


def main():
    warnings.simplefilter("ignore")
    tensors = {f"layer{index}": torch.randn(1_250_000) for index in range(100)}
    tensors["small"] = torch.randn(768)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, name) for name in ("model.pt", "model.safetensors", "distributed")]
        torch.save(tensors, paths[0])
        save_file(tensors, paths[1])
        dcp.save(tensors, checkpoint_id=paths[2])
        for path in paths:
            print(f"| {path.name} | {added(READER, path)} |")
        print(f"| model.pt, by torch.load | {added('torch.load(sys.argv[1])', paths[0])} |")


if __name__ == "__main__":
    main()
