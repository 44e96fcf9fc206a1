"""A tiny Llama learns to continue arithmetic sequences."""

import argparse
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--lr", type=float, default=1e-3)
options = parser.parse_args()


def collate(rows):
    time.sleep(0.1)  # a real model's steps take time, and this one's do not
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
arguments = TrainingArguments(
    "out",
    max_steps=options.steps,
    learning_rate=options.lr,
    save_steps=50,
    use_cpu=True,
    report_to="none",
)
rows = [(first + stride * torch.arange(16)) % 64 for first in range(64) for stride in (1, 2, 3, 4)]
trainer = Trainer(LlamaForCausalLM(config), arguments, data_collator=collate, train_dataset=rows)
trainer.train()
trainer.save_model("out/final")
