"""An ordinary DeepSpeed script: ZeRO-2 on made-up data. It saves into out/, and resumes from there."""

import json
import time
from pathlib import Path

import deepspeed
import torch

STEPS, SAVE_EVERY, ACCUMULATION = 120, 20, 2
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": ACCUMULATION,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}

# On a CPU, DeepSpeed would first spend minutes compiling an optional op for shared memory.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
_, state = engine.load_checkpoint("out")
position = state["position"] if state else 0

while engine.global_steps < STEPS:
    for _ in range(ACCUMULATION):
        seed = position * engine.world_size + engine.global_rank
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)).to(engine.device)
        position += 1
        loss = torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True))
        engine.backward(loss)
        engine.step()
    time.sleep(0.02)  # stands for a larger model
    if engine.global_steps % SAVE_EVERY == 0:
        engine.save_checkpoint("out", client_state={"position": position})

if engine.global_rank == 0:
    Path("weights.json").write_text(json.dumps({k: v.tolist() for k, v in model.state_dict().items()}))
