import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import ROOT

from obsrt import DeviceName

RECORDED = ROOT.parent / "shared" / "reference" / "device-names.json"
seeded = settings(derandomize=True, database=None, max_examples=200)

words = st.none() | st.from_regex(r"[A-Za-z][A-Za-z0-9_]{0,3}", fullmatch=True)
numbers = st.none() | st.integers(0, 3)
names = st.builds(
    lambda job, replica, task, kind, index: DeviceName(job, replica, task, kind, kind and index),
    *(words, numbers, numbers, words, numbers),
)


def test_the_names_recorded_from_tensorflow_all_agree():
    if not RECORDED.exists():
        pytest.skip(f"there is no {RECORDED}")
    recorded = json.loads(RECORDED.read_bytes())
    for case in recorded["parse"]:
        if case.get("error"):
            with pytest.raises(ValueError, match="is not a device name"):
                DeviceName.parse(case["input"])
        else:
            assert str(DeviceName.parse(case["input"])) == case["canonical"]
    for case in recorded["merge"]:
        assert str(DeviceName.parse(case["outer"]).merge(case["inner"])) == case["result"]


@pytest.mark.parametrize(
    ("spelled", "canonical"),
    [
        ("cuda:1", "/device:GPU:1"),
        ("sim:1", "/device:GPU:1"),
        ("cuda", "/device:GPU:*"),
        (torch.device("cpu"), "/device:CPU:*"),
        ("/device:GPU", "/device:GPU:*"),
    ],
)
def test_both_spellings(spelled, canonical):
    assert str(DeviceName.parse(spelled)) == canonical


@seeded
@given(names)
def test_a_name_survives_printing(name):
    assert DeviceName.parse(str(name)) == name


@seeded
@given(names, names, names)
def test_merging_is_associative_and_the_inner_name_wins(a, b, c):
    assert a.merge(b).merge(c) == a.merge(b.merge(c))
    assert b.matches(a.merge(b))
    assert a.matches(b) == b.matches(a) == (a.merge(b) == b.merge(a))


@seeded
@given(st.text("/:*0129 _-jobtaskdeviceGPUcuda٣", max_size=30))
def test_any_text_is_read_or_is_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert DeviceName.parse(str(DeviceName.parse(text))) == DeviceName.parse(text)
