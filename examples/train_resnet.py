"""Trains timm's resnet18 on made-up images. Usage: train_resnet.py [DEVICE]"""

import sys

import timm
import torch
from torch.utils.data import DataLoader, TensorDataset

device = sys.argv[1] if sys.argv[1:] else "cuda"
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 3, 112, 112), torch.randint(10, (96,)))
loader = DataLoader(data, batch_size=16, shuffle=True, pin_memory=device == "cuda")
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for images, labels in loader:
    logits = model(images.to(device, non_blocking=True))
    loss = torch.nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.6f}")
