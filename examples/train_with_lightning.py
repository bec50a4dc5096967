"""Trains a Lightning module on made-up images. Usage: train_with_lightning.py [DEVICE]"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = sys.argv[1] if sys.argv[1:] else "cuda"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )

    def training_step(self, batch, index):
        images, labels = batch
        assert images.device.type == device
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        print(f"loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
data = TensorDataset(torch.randn(640, 3, 32, 32), torch.randint(10, (640,)))
lightning.Trainer(
    accelerator=device,
    devices=1,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Classifier(), DataLoader(data, batch_size=32, shuffle=True))
