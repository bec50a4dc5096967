"""Fine-tunes distilgpt2 with the Hugging Face Trainer. Usage: train_with_trainer.py [DEVICE]"""

import sys
import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"

device = sys.argv[1] if sys.argv[1:] else "cuda"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
texts = [f"Step {i} moves one batch to the device, and reads nothing back. " * 2 for i in range(16)]
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]

with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        use_cpu=device == "cpu",
        per_device_train_batch_size=2,
        max_steps=6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=rows)
    trainer.train()
assert trainer.model.device.type == device
for entry in trainer.state.log_history[:-1]:
    print(f"loss {entry['loss']:.6f}")
