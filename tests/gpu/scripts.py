"""Two unchanged training scripts that never save, for the framework named by the first argument."""

import os
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

DEVICE = os.environ["CAMPAIGN_DEVICE"]
STEPS = 400


def with_hf():
    from hf_tiny import new_trainer

    trainer = new_trainer(max_steps=STEPS, use_cpu=DEVICE == "cpu", bf16=DEVICE != "cpu")
    trainer.train()
    return trainer.args.device.type, trainer.state.global_step


def with_lightning():
    import lightning
    from lightning_tiny import Model

    trainer = lightning.Trainer(
        max_steps=STEPS, accelerator=DEVICE, devices=1, enable_checkpointing=False, limit_val_batches=0
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(64, 4), 2, shuffle=True))
    return trainer.strategy.root_device.type, trainer.global_step


if __name__ == "__main__":
    register_optimizer_step_post_hook(lambda *_: time.sleep(0.02))  # so that a device takes seconds too
    kind, step = {"hf": with_hf, "lightning": with_lightning}[sys.argv[1]]()
    print(f"finished on {kind} after {step}")
