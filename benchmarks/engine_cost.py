"""What the DeepSpeed and Accelerate adapters add to each step, in CPU time, on one rank with a tiny model.

Run it with `python -m benchmarks.engine_cost`. Reports are encoded but not sent, as there is no agent.
"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import accelerate
import deepspeed
import torch

from benchmarks.adapter_setup import pose_as_job
from campaign.frameworks import registry
from campaign.node.trainer import loader, run

STEPS, ROUNDS = 50, 40
BATCH = torch.ones(4, 4)


def accelerate_step() -> Callable[[], None]:
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-6))

    def step() -> None:
        accelerator.backward(model(BATCH).mean())
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_step() -> Callable[[], None]:
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 4})[0]

    def step() -> None:
        engine.backward(engine(BATCH).mean())
        engine.step()

    return step


def milliseconds(step: Callable[[], None]) -> float:
    began = time.process_time()
    for _ in range(STEPS):
        step()
    return 1000 * (time.process_time() - began) / STEPS


def install_adapters(names: list[str], folder: str) -> None:
    adapters = [
        {"name": name, "path": str(adapter.path), "modules": adapter.modules}
        for name, adapter in registry.adapters().items()
        if name in names
    ]
    pose_as_job(folder, adapters=adapters)
    loader.watch_imports()


def main() -> None:
    torch.set_num_threads(1)
    deepspeed.ops.__compatible_ops__ = {}  # so that it compiles nothing
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    trainers = {"accelerate": accelerate_step, "deepspeed": deepspeed_step}
    plain = {name: make() for name, make in trainers.items()}  # made before the adapters, so not followed
    with tempfile.TemporaryDirectory() as folder:
        install_adapters(list(trainers), folder)
        for name, make in trainers.items():
            followed, reports = make(), []
            run.report = lambda report, reports=reports: reports.append(json.dumps(report))
            extra = statistics.median(
                milliseconds(followed) - milliseconds(plain[name]) for _ in range(ROUNDS)
            )
            print(f"{name}: {extra:.3f} ms a step, with {len(reports)} reports in {STEPS * ROUNDS} steps")


if __name__ == "__main__":
    main()
