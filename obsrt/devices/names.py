"""How a device is spelled in metrics and messages."""

import torch

# Taken before simulation can change it: a simulated GPU is `sim:0` here, whatever a program sees.
label = torch.device.__str__
