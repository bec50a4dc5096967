"""`obsrt run` is judged against plain `python`."""

import json
import signal
import socket
import subprocess
import sys

import pytest
from counts import sample
from processes import OBSRT, background, run, script, succeed

QUIET = ["run", "--port", "off", "--summary", "off"]

INTROSPECTION = """
    import os, sys
    print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sys.flags)
    print(sorted(os.environ.items()), "torch" in sys.modules, sys.stdin.read())
"""


def same_as_python(*arguments, **options):
    plain = run(sys.executable, *arguments, **options)
    watched = run(*OBSRT, *QUIET, *arguments, **options)
    assert watched.returncode == plain.returncode
    assert (watched.stdout, watched.stderr) == (plain.stdout, plain.stderr)
    return plain


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_the_program_sees_what_python_gives_it(tmp_path, program):
    script(tmp_path, INTROSPECTION)
    result = same_as_python(*program, "--port", "1", "--", "-m", "a b", cwd=tmp_path, input="in")
    assert "'a b'" in result.stdout


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("import torch; torch.ones(2) + torch.ones(3)", 1),
        ("def broken(:", 1),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_the_program_ends_as_it_does_under_python(tmp_path, source, code):
    assert same_as_python(script(tmp_path, source)).returncode == code


def test_a_missing_script_gets_pythons_message(tmp_path):
    assert "can't open file" in same_as_python(tmp_path / "absent.py").stderr


def test_variables_set_before_importing_torch_take_effect(tmp_path):
    source = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        print(torch.get_num_threads())
    """
    assert same_as_python(script(tmp_path, source)).stdout == "1\n"


def test_pytest_with_warnings_as_errors_runs_its_tests(tmp_path):
    tests = script(tmp_path, "import torch\ndef test_one(): assert torch.ones(1)", "test_one.py")
    result = succeed(*OBSRT, *QUIET, "-m", "pytest", "-W", "error", tests, cwd=tmp_path)
    assert "1 passed" in result.stdout


def test_a_job_that_fits_a_limit_on_its_address_space_still_does(tmp_path):
    source = r"""
        import re, time, torch
        optimizer = torch.optim.SGD((model := torch.nn.Linear(8, 8)).parameters())
        for _ in range(200):
            model(torch.ones(8)).sum().backward(), optimizer.step(), time.sleep(0.002)
        print(re.search(r"VmPeak:\s*(\d+)", open("/proc/self/status").read())[1])
    """
    program = script(tmp_path, source)
    limit = int(succeed(sys.executable, program).stdout) + 64 * 1024
    limited = ["sh", "-c", f'ulimit -v {limit}; exec "$@"', "sh"]
    result = succeed(*limited, *OBSRT, "run", "--port=0", program)
    assert "(native probe)" in result.stderr and "A step takes" in result.stderr


def test_the_programs_own_sitecustomize_runs_once(tmp_path):
    script(tmp_path, "MARK = 'customized'; print('ran')", "sitecustomize.py")
    program = script(tmp_path, "import sys; print(sys.modules['sitecustomize'].MARK, sys.path)")
    assert "customized" in same_as_python(program, env={"PYTHONPATH": str(tmp_path)}).stdout


def test_a_taken_port_stops_the_run_before_the_program_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run(*OBSRT, "run", "--port", port, script(tmp_path, "print('started')"))
    assert (result.returncode, result.stdout) == (2, "")
    assert f"port {port} on 127.0.0.1 is already in use" in result.stderr


def test_a_failed_run_leaves_a_summary_and_the_metrics_file(tmp_path, probe):
    source = """
        import os, torch
        os.chdir("/")
        batch = torch.ones(8).to("sim:0")
        batch + torch.ones(8)
    """
    options = [
        "--port",
        "0",
        "--simulate-gpus",
        "1",
        "--probe",
        probe,
        "--metrics-file",
        "out.prom",
    ]
    result = run(*OBSRT, "run", *options, script(tmp_path, source), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "obsrt.PlacementError: aten::add would run on sim:0" in result.stderr
    summary = result.stderr.rpartition("obsrt: ")[2]
    assert f"({probe} probe)" in summary
    assert all(part in summary for part in ("aten::ones", "cpu -> sim:0", "batch + torch.ones(8)"))
    scrape = (tmp_path / "out.prom").read_text()
    assert sample(scrape, "obsrt_placement_errors_total", site="program.py:4") == 1


def test_a_metrics_file_in_no_directory_is_refused_before_the_program_starts(tmp_path):
    target = tmp_path / "absent" / "out.prom"
    result = run(*OBSRT, *QUIET, "--metrics-file", target, script(tmp_path, "print('started')"))
    assert (result.returncode, result.stdout) == (2, "")
    assert "there is no directory" in result.stderr


def test_a_forked_child_writes_no_summary_of_its_own(tmp_path):
    source = """
        import os, torch
        if os.fork():
            os.wait()
        torch.ones(1)
    """
    result = succeed(*OBSRT, "run", "--port", "0", script(tmp_path, source))
    assert result.stderr.count(" probe)") == 1


def test_watching_makes_no_cuda_call_before_the_programs_own_or_in_a_forked_child(tmp_path):
    source = """
        import os, torch, obsrt
        def forbidden(*args):
            os._exit(9)
        torch.cuda._lazy_init = torch.cuda.device_count = torch.cuda.memory_stats = forbidden
        torch.ones(1)
        assert "cuda" not in obsrt.current_session().scrape()
        if not os.fork():
            obsrt.current_session().scrape()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run(*OBSRT, *QUIET, script(tmp_path, source)).returncode == 0


def test_help_does_not_import_torch():
    result = succeed(sys.executable, "-X", "importtime", *OBSRT[1:], "--help")
    assert "demo" in result.stdout
    assert "torch" not in result.stderr


def test_an_unknown_flag_is_named_with_the_nearest():
    assert "Did you mean --policy?" in run(*OBSRT, "run", "--polcy", "warn", "x.py").stderr


def test_the_demo_runs_until_stopped_and_names_its_mistake(tmp_path):
    log = tmp_path / "log"
    with background(*OBSRT, "demo", "--port", "0", log=log, stdout=subprocess.PIPE) as demo:
        assert demo.stdout.readline().startswith(b"step 0")
        demo.terminate()
        assert demo.wait() == 0
    assert 'register_buffer("scale"' in log.read_text()
    assert " probe)" in log.read_text()


def test_doctor_passes_here():
    result = succeed(*OBSRT, "doctor", "--port", "0")
    assert "ran and counted 10 ops on sim:0" in result.stdout


def test_a_python_that_has_torch_but_none_of_obsrts_libraries_is_watched(tmp_path):
    """Its sitecustomize stands for an environment that lacks them."""
    lacking = "import sys\nif sys.orig_argv[-1] == 'other': sys.modules.update(msgspec=None)"
    script(tmp_path, lacking, "sitecustomize.py")
    source = """
        import subprocess, sys, torch
        for _ in range(3):
            torch.optim.SGD([torch.ones(1)]).step()
        if "child" not in sys.argv:
            subprocess.run([sys.executable, __file__, "child", "other"], check=True)
    """
    options = "--port=off", "--report", tmp_path / "r.json"
    command = sys.executable, script(tmp_path, source), "other"
    wrapper = script(tmp_path, f"#!/bin/sh\nexec {' '.join(map(str, command))}\n", "other.sh")
    wrapper.chmod(0o755)
    said = succeed(*OBSRT, "run", *options, wrapper, env={"PYTHONPATH": str(tmp_path)}).stderr
    assert "exited with no uncaught exception" in said and "Error" not in said
    assert json.loads((tmp_path / "r.json").read_text())["steps"] == 6
