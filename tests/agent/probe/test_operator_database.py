"""PyTorch's own samples are the judge. `--all-ops` runs all of them, and `-s` shows the counts."""

from collections import Counter

import pytest
import torch
from databases import difference, entries, outcome, tensors_in

import obsrt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

UNINITIALISED = "its result is uninitialised memory"
ALWAYS_LEFT_OUT = dict.fromkeys(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split(),
    UNINITIALISED,
)
SPARSE = "sparse tensors are not simulated"


def sweep(request, judge, left_out):
    """`judge` gives each of an entry's samples a difference, None, or a reason to leave it out."""
    everything, counts, failures = request.config.getoption("--all-ops"), Counter(), {}
    for entry in entries(everything):
        if entry.name in left_out:
            counts[left_out[entry.name]] += len(entry.cases(everything))
            continue
        for verdict in judge(lambda entry=entry: entry.cases(everything)):
            counts[
                verdict if isinstance(verdict, Reason) else "failed" if verdict else "passed"
            ] += 1
            if verdict and not isinstance(verdict, Reason):
                failures.setdefault(entry.name, []).append(verdict)
    print(
        f"\n{request.node.name}:", *(f"\n  {count:6} {why}" for why, count in counts.most_common())
    )
    assert not failures, "\n".join(f"{k} ({len(v)}): {v[0]:.200}" for k, v in failures.items())
    assert counts["passed"] > 400


class Reason(str):
    pass


@pytest.mark.parametrize(
    ("probe", "anatomy"), [("native", "on"), ("native", "full"), ("python", "on")]
)
def test_values_gradients_and_exceptions_are_identical(watch, anatomy, request):
    class Model(torch.nn.Module):
        @obsrt.step()
        def forward(self, case):
            return outcome(case)

    def verdict(case, actual, expected):
        if "lstsq" not in getattr(case.function, "name", ""):
            return difference(actual, expected, rtol=0, atol=0)
        close = Reason("only close, since lstsq varies between plain runs too")
        return difference(actual, expected, rtol=1e-3, atol=1e-4) or close

    def judge(cases):
        expected, again = [outcome(case) for case in cases()], cases()
        with watch(policy="warn", anatomy=anatomy):
            actual = list(map(Model() if anatomy == "full" else outcome, again))
        return list(map(verdict, again, actual, expected))

    sweep(request, judge, ALWAYS_LEFT_OUT)


def test_scattered_samples_give_the_cpus_results(watch, kind, request):
    if kind != "sim":
        pytest.skip("CUDA's kernels draw and round differently")
    patterns = [["sim:0"] * 3, ["sim:0", "cpu", "cpu"], ["cpu", "sim:0", "sim:1"]]

    def scattering(first, *others):
        return lambda xs: [x.to(others[i % 2] if i else first) for i, x in enumerate(xs)]

    def verdict(case):
        expected = outcome(case, place=list)
        if isinstance(expected, type):
            return Reason("it raises on the CPU too")
        if any(each.layout != torch.strided for each in tensors_in(case.arguments)):
            return Reason(SPARSE)
        # A simulated GPU's attention may take the plain kernel where the CPU's takes the fused one.
        atol = 1e-3 if "scaled_dot_product" in getattr(case.function, "name", "") else 1e-4
        actual = (outcome(case, scattering(*pattern)) for pattern in patterns)
        return next(
            filter(None, (difference(x, expected, rtol=1e-3, atol=atol) for x in actual)), None
        )

    def judge(cases):
        samples = cases()
        with watch(policy="silent"):
            return list(map(verdict, samples))

    sweep(request, judge, {**ALWAYS_LEFT_OUT, "to_sparse": SPARSE})
