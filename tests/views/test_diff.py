"""`obsrt diff`: the lines behind a rise, and the gates on ops and memory."""

import json
import re
from types import SimpleNamespace

import pytest
from processes import OBSRT, ROOT, TORCHRUN, script, succeed

from obsrt.analysis.per_step import COUNTS, ops_per_step
from obsrt.cli import main
from obsrt.views import report_file

OLD = ROOT / "tests" / "views" / "report_format_1.json"

PROGRAM = """
    import sys, torch
    steps, set_up = map(int, sys.argv[1:])
    weight = torch.zeros(256, 1024, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(set_up):
        weight.detach()[0, 0].item()
    for step in range(steps):
        loss = weight.sum()
        loss.backward()
        loss.item()
        optimizer.step()
"""

EDITED = "    # an edit that moves every line\n" + PROGRAM.lstrip("\n").replace(
    "        loss.item()\n",
    """\
        loss.item()
        loss.item()
        weight.detach().repeat(4, 1).cpu()
        loss + torch.ones(2)
""",
)


def record(directory, source, *arguments, launcher=()):
    report = directory / "report.json"
    options = ["--port=off", "--simulate-gpus=1", "--policy=warn", "--report", report]
    succeed(*OBSRT, "run", *options, *launcher, script(directory, source), *arguments)
    return report


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record(tmp_path_factory.mktemp("base"), PROGRAM, 10, 0)


@pytest.fixture(scope="module")
def worse(tmp_path_factory):
    return record(tmp_path_factory.mktemp("worse"), EDITED, 20, 0)


@pytest.fixture
def diff(capsys):
    def diff(*words):
        code, said = main(["diff", *map(str, words)]), capsys.readouterr()
        return code, re.sub(" +", " ", said.out + said.err)

    return diff


@pytest.fixture
def edited(base, tmp_path):
    def edited(change, name="edited.json"):
        report = json.loads(base.read_text())
        change(report)
        (tmp_path / name).write_text(json.dumps(report))
        return tmp_path / name

    return edited


def behind(text, figure):
    block = text.partition(f"Lines behind the rise in {figure}:\n")[2].partition("\n\n")[0]
    return [row.strip() for row in block.splitlines()[1:]]


def test_the_lines_behind_a_rise_are_named_across_an_edit(diff, base, worse):
    code, text = diff(base, worse)
    download, mix = "weight.detach().repeat(4, 1).cpu()", "loss + torch.ones(2)"
    assert code == 1
    assert "1 2 program.py:11, program.py:12 loss.item()" in behind(text, "syncs")
    assert behind(text, "copy bytes")[0] == f"0 B 4 MiB program.py:13 {download}"
    assert f"0 1 program.py:13 {download}" in behind(text, "copies")
    assert behind(text, "placement warnings") == [f"0 1 program.py:14 {mix}"]
    assert "rise in syncs" not in diff(worse, base)[1]


def test_the_lines_add_up_to_the_figures_for_each_step_when_merged_too(base, worse):
    reports = [report_file.load(str(each)) for each in (base, worse)]
    ((_, (merged, _)),) = report_file.load_merged([str(base), str(worse)])
    for report in (*reports, merged):
        for name in COUNTS:
            lines = sum(getattr(line, name) for line in report.per_line)
            assert lines == pytest.approx(getattr(report.per_step, name))


def timed(**seconds):
    def change(report):
        place = {"file": "a.py", "line": 1, "function": "f", "caller": None, "python_seconds": 0}
        report["step_seconds"] = sum(seconds.values())
        report["anatomy"]["lines"] = [
            {**place, "site": "a.py:1", "source": source, "seconds": each}
            for source, each in seconds.items()
        ]

    return change


def test_the_largest_rises_in_step_time_are_named_and_the_rest_are_summed(diff, edited):
    before = edited(timed(same=1, gone=2, a=1), "before.json")
    after = edited(timed(same=1, a=9, b=7, c=6, d=5, e=4, f=2, g=1))
    code, text = diff(before, after)
    assert code == 0
    assert behind(text, "step time (estimates)") == [
        "1 s 9 s a.py:1 a",
        *(f"0 us {x} s a.py:1 {name}" for name, x in zip("bcde", (7, 6, 5, 4), strict=True)),
        "0 us 3 s (other lines that rose)",
        "2 s 0 us (lines that fell, or are gone)",
    ]


@pytest.mark.parametrize(("flag", "row"), [("ops", "ops"), ("memory", "peak memory")])
def test_ops_and_memory_are_judged_only_on_request(diff, base, worse, flag, row):
    assert diff(base, worse, "--threshold=inf")[0] == 0
    assert diff(base, worse, "--threshold=inf", f"--{flag}-threshold=1000")[0] == 0
    code, text = diff(base, worse, "--threshold=inf", f"--{flag}-threshold=10")
    assert code == 1 and re.findall(r"(?m)^(\D+) \d.* <- worse", text) == [row]


def test_set_up_length_and_ranks_change_neither_ops_nor_memory(diff, base, tmp_path):
    ranks = record(tmp_path, PROGRAM, 300, 50, launcher=[*TORCHRUN, "--nproc-per-node=2"])
    assert {"0", "1"} == {each["rank"] for each in json.loads(ranks.read_text())["ranks"]}
    for pair in ((base, ranks), (ranks, base)):
        assert diff(*pair, "--threshold=inf", "--ops-threshold=0", "--memory-threshold=0")[0] == 0


def entries(*steps):
    return [
        SimpleNamespace(rank="", ended=index, first=first, steps=1, ops=ops)
        for index, (first, ops) in enumerate(steps)
    ]


def test_the_first_two_steps_are_set_up_however_many_threads_make_steps():
    assert ops_per_step(entries((1, 900), (2, 50), (3, 10), (4, 20))) == 15
    assert ops_per_step(entries((1, 900), (1, 50), (1, 10), (1, 20))) == 15
    assert ops_per_step(entries((1, 900), (2, 50))) is None


@pytest.mark.parametrize(
    ("flag", "lack"),
    [
        ("ops", {"history": []}),
        ("memory", {"peak_memory_bytes": None}),
        ("time", {"step_seconds": None}),
    ],
)
def test_a_gate_whose_figure_is_missing_is_an_error(diff, base, edited, flag, lack):
    lacking = edited(lambda report: report.update(lack))
    assert diff(base, lacking)[0] == 0
    for pair in ((base, lacking), (lacking, base)):
        code, text = diff(*pair, f"--{flag}-threshold=10")
        assert code == 2 and f"{lacking} has no such figure" in text


def test_an_earlier_report_is_still_compared(diff, worse):
    code, text = diff(OLD, worse)
    assert code == 1 and f"{OLD} does not have copy bytes by line." in text
    assert diff(OLD, worse, "--memory-threshold=10")[0] == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda job: job.update(program="b.py"), "program: program.py, and then b.py"),
        (lambda job: job["hosts"][0].update(cpu="Z80", cores=1), "and then Z80 with 1 core."),
        (lambda job: job["hosts"][0].update(gpus=["H100"]), "and then H100."),
        (lambda job: job["hosts"][0].update(name="another-container"), None),
    ],
)
def test_runs_of_other_programs_or_machines_are_called_so(diff, base, edited, change, words):
    code, text = diff(base, edited(lambda report: change(report["job"])))
    assert code == 0 and (words in text if words else "differ" not in text)
