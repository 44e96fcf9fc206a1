"""An Accelerate script with its own loop, automatic checkpoint names and resume, for `inject.py`."""

import os
from pathlib import Path

import inject
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

STEPS, SAVE_EVERY, ACCUMULATION = 44, 10, 2
FOLDER = f"out-{os.environ['CAMPAIGN_STAGE']}"

saves = len(list(Path(FOLDER).glob("checkpoints/*")))
names = ProjectConfiguration(FOLDER, automatic_checkpoint_naming=True, iteration=saves)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION, project_config=names)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
if parent := os.environ.get("CAMPAIGN_INPUT_START_FROM"):
    from safetensors.torch import load_model

    load_model(model, f"{parent}/model.safetensors")
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
if saves:
    accelerator.load_state()

for step in range(saves * SAVE_EVERY + 1, STEPS + 1):
    inject.before_step(step, model)
    batches = torch.Generator().manual_seed(2 * step + inject.rank())
    for x in torch.randn(ACCUMULATION, 4, 4, generator=batches):
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)))
            inject.poison(step, model)
            optimizer.step()
            optimizer.zero_grad()
    if accelerator.is_main_process:
        print(f"step {step}/{STEPS}")
    if step % SAVE_EVERY == 0:
        accelerator.save_state()
accelerator.end_training()
