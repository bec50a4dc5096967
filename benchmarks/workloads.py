"""The work that the benchmarks time. Each function sets up, and returns one timed unit."""

import torch
from torch import nn

MODEL = "distilbert/distilgpt2"
TEXT = "The runtime counts every operation and names the line that caused each copy. " * 2


def _repeated(times, function, *args):
    def unit():
        for _ in range(times):
            function(*args)

    unit.calls = times
    return unit


def _training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _language_model(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").to(device)
    return AutoModelForCausalLM.from_pretrained(MODEL).to(device), tokens


def tiny_add(device):
    return _repeated(5000, torch.add, torch.ones(4, device=device), torch.ones(4, device=device))


def view(device):
    return _repeated(5000, torch.ones(4, device=device).view, 2, 2)


def small_transformer_step(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device)
    batch = torch.randn(2, 8, 32, device=device)
    return _repeated(5, _training(model, lambda: model(batch).square().mean()))


def distilgpt2_step(device):
    model, tokens = _language_model(device)
    model.train()
    return _repeated(1, _training(model, lambda: model(**tokens, labels=tokens.input_ids).loss))


def distilgpt2_generate(device):
    model, tokens = _language_model(device)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}
    return _repeated(1, lambda: model.generate(**tokens, **options))


def tiny_upload(device):
    return _repeated(1000, torch.ones(4).to, device)


def item(device):
    return _repeated(1000, torch.ones((), device=device).item)


ON_ANY_DEVICE = (tiny_add, view, small_transformer_step, distilgpt2_step, distilgpt2_generate)
ON_AN_ACCELERATOR = (tiny_upload, item)
