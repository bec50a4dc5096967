"""Fine-tunes distilgpt2 on a few sentences, then generates text. It knows nothing of obsrt."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "A copy between devices takes time that the program never sees.",
    "A tensor belongs on the device where its operations run.",
    "Reading a loss on every step makes the host wait for the device.",
    "A constant in a module should be registered as a buffer.",
]

set_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
for step in range(8):
    loss = model(**batch, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.6f}")

prompt = tokenizer("A tensor belongs", return_tensors="pt").to(device)
tokens = model.eval().generate(
    **prompt, max_new_tokens=16, do_sample=True, pad_token_id=tokenizer.eos_token_id
)
print(tokenizer.decode(tokens[0]))
