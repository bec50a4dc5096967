"""The example scripts, and the commands that read their reports."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from processes import ENVIRONMENT, OBSRT, ROOT, run, script, succeed

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reports")

    def run_example(name):
        options = ["--port=off", "--simulate-gpus=1", "--report", directory / f"{name}.json"]
        return succeed(*OBSRT, "run", *options, EXAMPLES / f"{name}_training.py")

    return directory, run_example("slow"), run_example("fixed")


@pytest.fixture
def slow(runs):
    return runs[0] / "slow.json"


@pytest.fixture
def fixed(runs):
    return runs[0] / "fixed.json"


@pytest.fixture
def edited(slow, tmp_path):
    def edited(change):
        report = json.loads(slow.read_text())
        change(report)
        (tmp_path / "edited.json").write_text(json.dumps(report))
        return tmp_path / "edited.json"

    return edited


def test_the_report_names_all_six_faults_and_none_in_the_twin(runs, slow, fixed):
    _, slow_run, fixed_run = runs
    source = (EXAMPLES / "slow_training.py").read_text().splitlines()
    planted = [number for number, text in enumerate(source, 1) if "# fault" in text]
    kinds = ["cpu_op", "unpinned_upload", "round_trip", "tiny_copies", "repeated_upload", "sync"]
    findings = json.loads(slow.read_text())["findings"]
    assert sorted((f["line"], f["kind"]) for f in findings) == list(
        zip(planted, kinds, strict=True)
    )
    assert all(source[number - 1].strip() in slow_run.stderr for number in planted)
    assert "Waiting is not all time to be saved" in slow_run.stderr
    assert json.loads(fixed.read_text())["findings"] == []
    assert slow_run.stdout == fixed_run.stdout


def test_the_text_of_a_report_lists_its_findings(slow):
    text = succeed(*OBSRT, "report", slow).stdout
    assert text.partition("Lines at fault")[2].count("# fault") == 6


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_of_a_report_is_self_contained(slow, visit, width):
    written = succeed(*OBSRT, "report", slow, "--html").stdout.strip()
    assert written == str(slow.with_suffix(".html"))
    page = visit(f"file://{written}", width)
    assert page.get_by_label("Lines at fault").locator("li").count() == 6
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (page.asked_for, page.problems) == ([f"file://{written}"], [])


def test_a_report_is_shown_alike_without_the_programs_files(tmp_path):
    program, report = shutil.copy(EXAMPLES / "slow_training.py", tmp_path), tmp_path / "r.json"
    succeed(*OBSRT, "run", "--port=off", "--simulate-gpus=1", "--report", report, program)
    os.remove(program)
    succeed(*OBSRT, "report", report, "--json", tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(report.read_text())


def test_diff_fails_only_when_the_second_run_is_worse(slow, fixed):
    worse = run(*OBSRT, "diff", fixed, slow)
    assert worse.returncode == 1 and worse.stdout.count("New: ") == 6
    assert succeed(*OBSRT, "diff", slow, fixed).stdout.count("Gone: ") == 6
    assert "worse" not in succeed(*OBSRT, "diff", slow, slow).stdout


def test_the_thresholds_of_diff(slow, edited):
    def more(report):
        report["per_step"]["syncs"] *= 1.2
        report["step_seconds"] *= 2

    codes = [
        run(*OBSRT, "diff", slow, edited(more), *options).returncode
        for options in ([], ["--threshold=20%"], ["--threshold=20", "--time-threshold=50"])
    ]
    assert codes == [1, 0, 1]


def into_a_closed_pipe(*command, unbuffered=""):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        env = {**ENVIRONMENT, "PYTHONUNBUFFERED": unbuffered}
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=env, timeout=60)
    return ended.returncode, ended.stderr.decode()


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_command_ends_quietly_when_its_reader_has_left(unbuffered):
    report = ROOT / "tests" / "views" / "report_format_1.json"
    for words in (["report", report], ["diff", report, report]):
        assert into_a_closed_pipe(*OBSRT, *words, unbuffered=unbuffered) == (141, "")
    assert into_a_closed_pipe(*OBSRT, "--help", unbuffered=unbuffered)[1] == ""


def test_a_program_meets_a_closed_pipe_as_it_does_under_python(tmp_path):
    program = script(tmp_path, "print('lost', flush=True)")
    status, said = into_a_closed_pipe(sys.executable, program)
    watched, also_said = into_a_closed_pipe(*OBSRT, "run", "--port=off", program)
    assert watched == status and "BrokenPipeError" in said and "BrokenPipeError" in also_said
