"""How a device is spelled in metrics and messages."""

import torch

# Taken before simulation can change it: a simulated GPU is `sim:0` here, whatever a program sees.
label = torch.device.__str__


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """With no subclass or mode asked. A lazy parameter would refuse."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return tuple(torch._C.TensorBase.size(tensor))
