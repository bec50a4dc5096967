"""The simulated devices themselves, with no session running."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

MODULES = {
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), (2, 2, 4, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
    "lstm": (lambda: nn.LSTM(4, 3), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3, bidirectional=True), (3, 2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_the_cpus_values_and_gradients(gpu, name):
    make, shape = MODULES[name]
    on_cpu, batch = make(), torch.randn(shape)

    def result(module, batch):
        output = module(batch)[0]
        return output, torch.autograd.grad(output.sin().sum(), list(module.parameters()))

    on_gpu = result(copy.deepcopy(on_cpu).to(gpu), batch.to(gpu))
    assert on_gpu[0].device == torch.device(gpu)
    assert_close(on_gpu, result(on_cpu, batch), check_device=False, rtol=1e-2, atol=1e-3)


def test_forward_mode_with_a_constant_operand(gpu):
    x = torch.full((2,), 3.0, device=gpu)
    assert torch.func.jvp(lambda y: y * x + x, (x,), (x,))[1].tolist() == [9, 9]


def test_mixed_inputs_are_refused(gpu, second_gpu):
    for other in ("cpu", second_gpu):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            torch.ones(2, device=gpu) + torch.ones(2, device=other)


def test_a_device_owns_its_memory(gpu):
    host = torch.ones(2)
    device = host.to(gpu)
    host.zero_()
    device.cpu().zero_()
    assert device.tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        device.numpy()


def test_moving_a_module_keeps_its_parameters(gpu):
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(gpu).weight is weight


def test_a_checkpoint_comes_back_on_its_device(gpu):
    file, tensor = io.BytesIO(), torch.arange(6, device=gpu)[2:]
    torch.save(tensor, file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), tensor)


def test_a_loader_pins_its_batches_while_sessions_come_and_go(watch, gpu):
    total = 0
    for batch in DataLoader(torch.ones(8, 2), batch_size=2, pin_memory=True, num_workers=1):
        with watch():
            assert batch.is_pinned()
            total += batch.to(gpu, non_blocking=True).sum().item()
    assert total == 16


def test_an_index_past_the_device_count_is_refused(gpu, kind):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"{kind}:{torch.accelerator.device_count()}")
