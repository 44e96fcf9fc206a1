"""An ordinary Trainer script: a tiny Llama learns to continue arithmetic sequences."""

from dataclasses import dataclass

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

VOCABULARY = 64


@dataclass
class Arguments:
    final_dir: str
    init_from: str | None = None
    max_stride: int = 4


def sequences(max_stride):
    rows = [
        (first + stride * torch.arange(32)) % VOCABULARY
        for first in range(VOCABULARY)
        for stride in range(1, max_stride + 1)
    ]
    return [{"input_ids": row, "labels": row} for row in rows]


def new_model():
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_dropout=0.1,
    )
    return LlamaForCausalLM(config)


def main():
    own, training = HfArgumentParser((Arguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(training.seed)
    model = LlamaForCausalLM.from_pretrained(own.init_from) if own.init_from else new_model()
    trainer = Trainer(model=model, args=training, train_dataset=sequences(own.max_stride))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(training.output_dir))
    trainer.save_model(own.final_dir)


if __name__ == "__main__":
    main()
