"""Fine-tunes a language model on the lines of a text file, with LoRA and a bfloat16 base.

    pip install transformers peft
    shoal run --trainers 2 examples/lora.py TEXT_FILE

The base is in no optimizer, so the job stores it once, and its checkpoints have only the adapters.
On a CPU that has no bfloat16 instructions, torch takes up to a minute for a batch.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import shoal

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--out", default="shoal-runs/adapters")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8)).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def collate(lines):
    batch = tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


lines = [
    line + tokenizer.eos_token for line in args.text.read_text("utf-8-sig").splitlines() if line
]
data = DataLoader(lines, batch_size=8, shuffle=True, collate_fn=collate)

trainer = shoal.Trainer(model, optimizer)
for batch in trainer.batches(data, max_epochs=args.epochs):
    model(**batch).loss.backward()
    trainer.step()

if trainer.is_global_zero:
    model.save_pretrained(args.out)
