"""Today's architectures give the CPU's results on a simulated GPU, and the sweep can tell."""

import importlib
import math

import pytest
import torch
from sweeping import SWEEP, matched

pytestmark = pytest.mark.slow


def test_a_seeded_slice_of_transformers_and_diffusers_matches_the_cpu():
    counts = matched("transformers", "diffusers", "--sample=5", "--seed=3702")
    assert list(counts) == ["transformers", "diffusers"]
    for stages in counts.values():
        assert min(stages["forward"], stages["autocast"], stages["backward"]) >= 3
        assert stages["generation"] >= 1


@pytest.fixture
def stages(monkeypatch):
    monkeypatch.syspath_prepend(SWEEP)
    return importlib.import_module("stages")


def results(scores=1.0, token=7, gradients=(1.0,)):
    return {
        "outputs": [torch.full((4,), scores), torch.tensor([token])],
        "gradients": [torch.full((4,), each) for each in gradients],
    }


@pytest.mark.parametrize(
    ("stage", "change", "complaint"),
    [
        ("forward", {"scores": 1.0001}, None),
        ("forward", {"scores": 1.01}, "off by 0.01, more than 0.001"),
        ("forward", {"scores": math.inf}, "off by 1, more than 0.001"),
        ("generation", {"token": 8}, "the tokens or indices differ from the CPU's"),
        ("backward", {"gradients": [1.5]}, "off by 0.5, more than 0.001"),
        ("backward", {"gradients": []}, "0 gradients, and 1 on the CPU"),
        ("autocast", {"scores": 1.01}, None),
        ("autocast", {"scores": 1.1}, "off by 0.1, more than 0.05"),
    ],
)
def test_a_wrong_result_is_told_from_rounding(stages, stage, change, complaint):
    on_cpu = {"forward": results(), stage: results()}
    assert stages.difference(stage, results(**change), on_cpu) == complaint
