"""A Trainer with every kind of state, which is struck at a chosen phase of a step. Its argument is JSON.

`faults` has an entry for each attempt: a rank, a step, a phase and what happens. `lora` trains an adapter,
and `settings` are the Trainer's. The result is all that an undisturbed run must have in common with it.
"""

import hashlib
import json
import os
import random
import signal
import sys

import numpy as np
import torch
from hf_tiny import SHAPE, new_trainer, rows
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, set_seed
from transformers.trainer_callback import ExportableState

options = json.loads(sys.argv[1])
rank, attempt = int(os.environ["RANK"]), int(os.environ["CAMPAIGN_ATTEMPT"])


def reach(phase, step):
    for victim, at, where, what in options.get("faults", [])[attempt - 1 : attempt]:
        if victim not in (rank, "all") or (at, where) != (step, phase):
            continue
        if what == "raise":
            raise ValueError("a bad batch")
        if what == "nan":  # in the optimizer, where no loss shows it
            next(iter(trainer.optimizer.state.values()))["exp_avg"].fill_(float("nan"))
            raise ValueError("a bad batch")
        os.kill(os.getpid(), getattr(signal, what))


class Strikes(TrainerCallback, ExportableState):
    def __init__(self):
        self.seen = []

    def state(self):
        return {"args": {}, "attributes": {"seen": list(self.seen)}}

    def on_substep_end(self, args, state, control, **_):
        reach("between batches", state.global_step + 1)

    def on_pre_optimizer_step(self, args, state, control, **_):
        reach("gradients", state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)
        reach("update", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        reach("evaluation", state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.seen.append(f"epoch {state.epoch}")
        torch.rand(1)
        reach("epoch", state.global_step)


class NoisyTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        loss = outputs.loss * (1 + random.random() + np.random.rand())
        return (loss, outputs) if return_outputs else loss

    def _save_optimizer_and_scheduler(self, output_dir):
        if self.args.output_dir == "out":
            reach("save", self.state.global_step)
        super()._save_optimizer_and_scheduler(output_dir)


def subtract_running_mean(norm, inputs, output):
    if norm.training:
        norm.mean += 0.1 * (output.detach().mean() - norm.mean)
    return output - norm.mean


set_seed(0)
model = LlamaForCausalLM(LlamaConfig(**SHAPE, tie_word_embeddings=True))
if options.get("lora"):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
else:
    model.model.norm.register_buffer("mean", torch.zeros(()))
    model.model.norm.register_forward_hook(subtract_running_mean)
settings = {"restore_callback_states_from_checkpoint": True, "logging_steps": 1, **options["settings"]}
data = rows(16 * int(os.environ["WORLD_SIZE"]))
trainer = new_trainer(model=model, data=data, callbacks=[Strikes()], kind=NoisyTrainer, **settings)
trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=3)
set_seed(rank + 1)
trainer.train()

if rank == 0:
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    [strikes] = (each for each in trainer.callback_handler.callbacks if isinstance(each, Strikes))
    kept = ("step", "loss", "grad_norm", "learning_rate", "eval_loss")
    log = [[row.get(name) for name in kept] for row in trainer.state.log_history[:-1]]
    result = {
        "weights": hashlib.sha256(weights).hexdigest(),
        "log": [[float(f"{value:.3g}") if value else value for value in row] for row in log],
        "flos": trainer.state.total_flos,
        "scale": trainer.accelerator.scaler.get_scale(),
        "seen": strikes.seen,
    }
    with open(os.environ["CAMPAIGN_OUTPUT_RESULT"], "w") as file:
        json.dump(result, file)
