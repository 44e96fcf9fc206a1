"""An ordinary Accelerate script on made-up data. It saves into out/step_N, and resumes from the newest."""

import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, SAVE_EVERY, ACCUMULATION = 6, 20, 2

accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, cpu=not torch.accelerator.is_available())
torch.manual_seed(0)
inputs = torch.randn(640, 4)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

step = max((int(path.name.removeprefix("step_")) for path in Path("out").glob("step_*")), default=0)
if step:
    accelerator.load_state(f"out/step_{step}")
first_epoch, batches_done = divmod(step * ACCUMULATION, len(loader))

for epoch in range(first_epoch, EPOCHS):
    for x, y in accelerator.skip_first_batches(loader, batches_done if epoch == first_epoch else 0):
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            time.sleep(0.02)  # stands for a larger model
            if step % SAVE_EVERY == 0:
                accelerator.save_state(f"out/step_{step}")

accelerator.save_model(model, "final")
accelerator.end_training()
