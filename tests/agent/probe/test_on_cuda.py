import sys

import pytest
from processes import ROOT, run, succeed


def test_the_device_tests_pass_on_cuda(kind):
    if kind == "cuda":
        pytest.skip("this run is the one on CUDA")
    if run(sys.executable, "-c", "import torch; assert torch.cuda.is_available()").returncode:
        pytest.skip("needs a GPU")
    result = succeed(sys.executable, "-m", "pytest", "--device=cuda", "-m", "devices", cwd=ROOT)
    assert " passed" in result.stdout
