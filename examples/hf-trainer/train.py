"""An ordinary Trainer script: a tiny Llama learns to continue arithmetic sequences."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

steps, strides = map(int, sys.argv[1:])
rows = [(first + stride * torch.arange(32)) % 64 for first in range(64) for stride in range(1, strides + 1)]

set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
trainer = Trainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments("out", max_steps=steps, learning_rate=3e-3, save_steps=50, report_to="none"),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train()
trainer.save_model("out/final")
