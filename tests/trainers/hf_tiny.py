"""A tiny Llama and its data, for the tests of Hugging Face's Trainer."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCABULARY = 32
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "attention_dropout": 0.1,
}


def new_model(seed=0, **shape):
    set_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**SHAPE | shape))


def rows(count=16):
    sequences = ((row + (1 + row % 3) * torch.arange(8)) % VOCABULARY for row in range(count))
    return [{"input_ids": sequence, "labels": sequence} for sequence in sequences]


def new_trainer(output_dir="out", *, model=None, data=None, callbacks=(), kind=Trainer, **changes):
    """By default 12 steps, of which 4 make an epoch."""
    settings = {
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(
        model=model or new_model(),
        args=TrainingArguments(output_dir, **settings | changes),
        train_dataset=rows() if data is None else data,
        eval_dataset=rows(4),
        callbacks=list(callbacks),
    )
