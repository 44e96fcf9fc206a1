"""An ordinary Trainer script for several CPU ranks, with dropout. It never saves or resumes by itself."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
rows = [(first + stride * torch.arange(32)) % 64 for first in range(64) for stride in range(1, 5)]
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
trainer = Trainer(
    model=LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_dropout=0.1, **shape)),
    args=TrainingArguments(
        "out",
        max_steps=int(sys.argv[1]),
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train()
trainer.save_model("out/final")
