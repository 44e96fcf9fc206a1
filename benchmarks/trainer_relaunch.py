"""Seconds from the kill of a Hugging Face Trainer to its next step: python benchmarks/trainer_relaunch.py"""

import json
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

KILLS = 4
ROWS = {
    "cold": {},
    "warm, torch alone": {"restart": "warm", "adapter": "off"},
    "warm, with the framework": {"restart": "warm"},
}
SCRIPT = f"""
import os, time
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

attempt = int(os.environ["CAMPAIGN_ATTEMPT"])

class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(attempt, time.time(), file=open(os.environ["TIMES"], "a"), flush=True)
        if attempt <= {KILLS} and state.global_step == 3 * attempt:
            os.kill(os.getpid(), 9)

config = LlamaConfig(
    vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
)
Trainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments(os.environ["CAMPAIGN_CHECKPOINTS"], max_steps={3 * KILLS + 1}, save_steps=1),
    train_dataset=[dict(input_ids=torch.arange(8), labels=torch.arange(8))] * 8,
    callbacks=[Kill()],
).train(os.environ["CAMPAIGN_RESUME"] or None)
"""


def relaunches(keys):
    with tempfile.TemporaryDirectory() as folder:
        times = Path(folder, "times")
        stage = {"command": [sys.executable, "train.py"], "env": {"TIMES": str(times)}, **keys}
        Path(folder, "train.py").write_text(SCRIPT)
        Path(folder, "c.yaml").write_text(json.dumps({"stages": {"train": stage}}))
        run = [sys.executable, "-m", "campaign", "run", "c.yaml"]
        subprocess.run(run, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        steps = [line.split() for line in times.read_text().splitlines()]
    return [float(new[1]) - float(old[1]) for old, new in pairwise(steps) if new[0] != old[0]]


if __name__ == "__main__":
    for name, keys in ROWS.items():
        print(f"{name}:", *(f"{seconds:.2f}" for seconds in relaunches(keys)), flush=True)
