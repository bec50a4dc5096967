"""Holds the counts to PyTorch's CUDA sources. Under `--device cuda` it tests the probes alone."""

import re

import pytest
import torch
from comparing import count
from known_counts import EXAMPLES, Given
from processes import ROOT
from samples import samples_of
from torch.utils.flop_counter import FlopCounterMode

import obsrt
from obsrt.base.cuda_kernels import kernels_of


@pytest.mark.parametrize("statement", EXAMPLES)
def test_a_statement_makes_cudas_syncs_and_copies(probe, gpu, statement):
    (prepare,) = samples_of(statement).values()
    assert count(prepare(gpu), probe)[:3] == EXAMPLES[statement]


def test_each_op_of_the_table_exists():
    ops = {op for kernel in kernels_of() for op in kernel.ops}
    assert ops - set(torch._C._dispatch_get_all_op_names()) == set()


@pytest.mark.parametrize("statement", [each for each in EXAMPLES if "] = " in each])
def test_an_assignment_writes_what_it_does_on_the_cpu(gpu, statement):
    found, expected = vars(Given(gpu)), vars(Given("cpu"))
    for names in (found, expected):
        exec(statement, names)
    target = statement.partition("[")[0]
    assert found[target].is_cuda and torch.equal(found[target].cpu(), expected[target])


def test_a_scalar_tensor_that_is_asked_for_is_made_on_the_device(gpu):
    assert torch.scalar_tensor(1.0, dtype=torch.half, device=gpu).device == torch.device(gpu)


@pytest.mark.parametrize(
    ("statement", "syncs"),
    [
        ("torch.equal(row, row + 1)", 1),
        ("ids.bincount()", 2),
        ("ids.repeat_interleave(lengths)", 2),
        ("ids.repeat_interleave(lengths, output_size=4)", 0),
    ],
)
def test_a_dispatch_mode_hides_no_read_inside_an_op(probe, gpu, statement, syncs):
    names = vars(Given(gpu))

    def run():
        with FlopCounterMode(display=False):
            exec(statement, names)

    # The Python probe sees only the op, and counts it once.
    assert count(run, probe).syncs == (syncs if probe == "native" else min(syncs, 1))


def test_the_summary_says_where_simulated_counts_come_from(watch, kind, gpu):
    run = samples_of("row[0] = 1.0")[""](gpu)
    with watch() as session:
        for _ in range(30):
            with obsrt.step():
                run()
    said = " ".join(session.report().model.notes)
    assert ("the counts follow PyTorch's CUDA sources" in said) == (kind == "sim")
    assert all((ROOT / page).exists() for page in re.findall(r"docs/\S+\.md", said))
