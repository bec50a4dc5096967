import subprocess
import sys

import pytest
from processes import (
    OBSRT,
    ROOT,
    announced_port,
    background,
    losses_on_cpu_and_simulated,
    prometheus,
    script,
    succeed,
)

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "finetune_gpt2.py"


def test_a_hugging_face_script_prints_the_same_and_prometheus_shows_its_ops(tmp_path):
    expected = succeed(sys.executable, EXAMPLE).stdout
    # A short run could end between two scrapes, so the process stays until it has been seen.
    source = "import runpy, sys; runpy.run_path(sys.argv[1]); print('done', flush=True); input()"
    command = [*OBSRT, "run", "--port=0", "--probe=native", script(tmp_path, source), EXAMPLE]
    log, pipes = tmp_path / "log", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        background(*command, log=log, text=True, **pipes) as process,
        prometheus(tmp_path, announced_port(process, log)) as server,
    ):
        assert "".join(iter(lambda: process.stdout.readline() or "done\n", "done\n")) == expected
        server.wait("obsrt_step_duration_seconds_count == 7")
        ((_, median),) = server.query(
            'histogram_quantile(0.5, obsrt_op_duration_seconds_bucket{op="aten::addmm"})'
        )
        assert median > 0
        assert server.query('obsrt_build_info{probe="native"}')


@pytest.mark.parametrize("example", ["train_with_trainer.py", "train_with_lightning.py"])
def test_a_cuda_script_trains_to_the_cpus_losses(tmp_path, example):
    on_cpu, simulated = losses_on_cpu_and_simulated(example, tmp_path)
    assert simulated == pytest.approx(on_cpu, rel=1e-4)
