"""The Trainer that every launcher restarts: two gloo ranks, 1 s a step, and a save every 100 steps.

    python redo_trainer.py CHECKPOINTS STAMPS

It knows nothing of any launcher, and appends a clock reading to STAMPS as each step begins and ends. To
shorten the wait, steps far from a fault take no time when they are first done, unless ALL_PACED is set.
"""

import os
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

NEAR_A_FAULT = range(47, 53)  # of each 100 steps
folder, stamps = sys.argv[1:]
with open(stamps) as file:
    reached = max((int(line.split()[0].partition("-")[2]) for line in file), default=0)


def stamp(event, args):
    with open(stamps, "a") as file:
        file.write(f"{event} {args.process_index} {os.getpid()} {time.monotonic()}\n")


class Pace(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        step = state.global_step + 1
        stamp(f"began-{step}", args)
        if step <= reached or step % 100 in NEAR_A_FAULT or os.environ.get("ALL_PACED"):
            time.sleep(1)  # as a host waits for its device

    def on_step_end(self, args, state, control, **_):
        stamp(f"ended-{state.global_step}", args)


config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
rows = torch.randint(32, (4096, 8), generator=torch.Generator().manual_seed(0))
os.makedirs(folder, exist_ok=True)
Trainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments(folder, max_steps=10_000, save_steps=100, logging_steps=1, **quiet),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[Pace()],
).train(resume_from_checkpoint=get_last_checkpoint(folder))
