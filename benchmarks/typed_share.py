"""The share of real models' calls that have a typed kernel, and the commonest ops that do not."""

from collections import Counter

import torch
import workloads

import obsrt
from obsrt.agent.probe import keys
from obsrt.agent.probe.python import PythonProbe


def calls_of(unit):
    """By overload, which the Python probe knows and the metrics leave out."""
    calls, run = Counter(), PythonProbe._run_timed

    def counting(probe, overload, *rest):
        calls[f"{overload.op}.{overload._overload}".rstrip(".")] += 1
        return run(probe, overload, *rest)

    unit()
    PythonProbe._run_timed = counting
    with obsrt.start(port=None, probe="python"):
        unit()
    PythonProbe._run_timed = run
    return calls


def main():
    counted = {
        each.__name__: calls_of(each("cpu")) for each in workloads.available(workloads.MODELS)
    }
    obsrt.start(port=None, probe="native").stop()
    for name, calls in counted.items():
        is_typed = torch._C._dispatch_has_kernel_for_dispatch_key
        boxed = Counter({op: n for op, n in calls.items() if not is_typed(op, keys.OP_KEY)})
        share = 1 - boxed.total() / calls.total()
        print(f"| {name} | {calls.total()} | {share:.1%} |", boxed.most_common(12))


if __name__ == "__main__":
    main()
