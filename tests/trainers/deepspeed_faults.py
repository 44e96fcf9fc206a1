"""A DeepSpeed script with its own loop, saves and resume, for the faults of `inject.py`."""

import os

import deepspeed
import inject
import torch

STEPS, SAVE_EVERY, ACCUMULATION = 44, 10, 2
FOLDER = f"out-{os.environ['CAMPAIGN_STAGE']}"

deepspeed.ops.__compatible_ops__ = {}  # so that it compiles nothing
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": ACCUMULATION,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
}
if inject.planned("bad_batch"):
    del config["zero_optimization"]  # which would pass over a gradient of NaN by itself
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
loaded, state = engine.load_checkpoint(FOLDER)
if not loaded and (parent := os.environ.get("CAMPAIGN_INPUT_START_FROM")):
    engine.load_checkpoint(*os.path.split(parent), load_module_only=True)

for step in range(state["step"] + 1 if loaded else 1, STEPS + 1):
    inject.before_step(step, model)
    batches = torch.Generator().manual_seed(2 * step + inject.rank())
    for x in torch.randn(ACCUMULATION, 4, 4, generator=batches):
        engine.backward(torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True)))
        inject.poison(step, model)
        engine.step()
    if step % SAVE_EVERY == 0:
        engine.save_checkpoint(FOLDER, client_state={"step": step})
