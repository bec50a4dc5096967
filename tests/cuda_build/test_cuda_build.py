"""What needs PyPI's CUDA build of torch, though no GPU: torchvision for timm, and Triton."""

import pytest
from processes import OBSRT, losses_on_cpu_and_simulated, run, script


def test_resnet18_trains_to_the_cpus_losses(tmp_path):
    on_cpu, simulated = losses_on_cpu_and_simulated("train_resnet.py", tmp_path)
    assert simulated == pytest.approx(on_cpu, rel=1e-4)


def test_a_triton_kernel_gets_a_clear_error(tmp_path):
    source = """
        import torch, triton, triton.language as tl

        @triton.jit
        def fill(out):
            tl.store(out, 1.0)

        fill[(1,)](torch.zeros(1, device="cuda"))
    """
    result = run(*OBSRT, "run", "--port=off", "--simulate-gpus=1", script(tmp_path, source))
    assert "obsrt cannot simulate a Triton kernel" in result.stderr
