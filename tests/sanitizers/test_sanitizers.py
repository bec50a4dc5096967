"""The tests of the C++, with it compiled under a sanitizer. Python and torch are not."""

import platform
import re
import sys

import pytest
from processes import ENVIRONMENT, ROOT, run, succeed

TESTS = [
    *"tests/agent/events tests/agent/placement tests/agent/probe/test_counting.py".split(),
    *"tests/agent/probe/test_transparency.py tests/sim/test_simulation.py".split(),
    *"tests/runtime/test_executors.py tests/agent/probe/test_frames.py".split(),
    *(f"tests/record/test_{x}.py" for x in ("full_tables", "history", "shared_layout")),
    *(f"tests/analysis/test_{x}.py" for x in ("anatomy", "numerics", "memory_growth")),
    # With growth, a search of the heap, a trace, a stall and its stacks.
    "tests/agent/probe/test_reactions.py::test_every_reaction_leaves_the_output_as_it_is[0]",
    "tests/api/test_faults.py::test_threads_start_and_stop_sessions_while_others_run_ops",
]


@pytest.mark.parametrize(("sanitizer", "runtime"), [("address", "asan"), ("thread", "tsan")])
def test_the_cpp_is_clean(tmp_path, sanitizer, runtime):
    build = {
        "CXX": f"g++ -fsanitize={sanitizer}",
        "OBSRT_CACHE_DIR": ENVIRONMENT.get("OBSRT_CACHE_DIR", str(tmp_path)),
    }
    for library in succeed(sys.executable, "-m", "obsrt", "build", env=build).stdout.split():
        assert f"lib{runtime}" in succeed("readelf", "-d", library).stdout
    names = (f"lib{runtime}.so", "libstdc++.so")  # the second, for it to intercept exceptions
    preloaded = [succeed("g++", f"-print-file-name={name}").stdout.strip() for name in names]
    log = f"log_path={tmp_path}/report allocator_may_return_null=1"
    env = {
        **build,
        "LD_PRELOAD": " ".join(preloaded),
        # The probe frees nothing, by design. A large quarantine would hide a planted leak's trend.
        "ASAN_OPTIONS": f"detect_leaks=0 quarantine_size_mb=32 {log}",
        # Torch's own locks and counts are invisible to it, so their users are left out.
        "TSAN_OPTIONS": f"ignore_noninstrumented_modules=1 {log}",
    }
    fixed_addresses = ["setarch", platform.machine(), "-R"]  # which the runtimes expect
    # The thread sanitizer lets no forked child start a thread, as each watched one does.
    chosen = "not (python or loader or fork)" if sanitizer == "thread" else "not python"
    chosen += " and not (dtensors or another_rank or on_the_host or own_time)"  # whole jobs
    chosen += " and not greenlet"  # which copies whole stacks, with the sanitizer's guards in them
    pytest_run = [sys.executable, "-m", "pytest", "-q", "-k", chosen, "-m", "not slow", *TESTS]
    result = run(*fixed_addresses, *pytest_run, env=env, cwd=ROOT)
    reports = "".join(each.read_text() for each in tmp_path.glob("report*"))
    reports = re.sub(r".*WARNING: AddressSanitizer failed to allocate.*\n", "", reports)  # planted
    assert not reports and result.returncode == 0, (reports[:6000], result.stdout[-3000:])
