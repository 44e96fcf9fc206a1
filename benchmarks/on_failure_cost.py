"""python -m benchmarks.on_failure_cost

What the save on failure adds to a step of 1 s while nothing fails. A narrow Llama with the 20B profile's 64
layers takes steps with and without it in turn. A step is a sleep and an update with no gradients.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, STEPS = 1, 45  # the first 19 steps also check that the weights stand still until the update
LAYOUTS = {"DDP on 2 ranks": (2, 1), "HSDP on 2 x 2": (2, 2)}


def train(shards):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    from campaign.train import Checkpointer, setup

    rank = setup().rank
    torch.manual_seed(0)
    shape = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=64, **shape))
    if shards > 1:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2, shards), mesh_dim_names=("copy", "shard")))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    settings, seconds = json.loads(os.environ["CAMPAIGN_TRAINER"]), {"with": [], "without": []}
    for name in ("with", "without") * ROUNDS:
        wish = "always" if name == "with" else None
        os.environ["CAMPAIGN_TRAINER"] = json.dumps(settings | {"on_failure": wish})
        with Checkpointer(model, optimizer, {"scheduler": scheduler}) as checkpointer:
            checkpointer.load()
            for step in range(1, STEPS + 1):
                began = time.perf_counter()
                torch.rand(1)
                time.sleep(1)
                optimizer.step()
                scheduler.step()
                checkpointer.step(step)
                seconds[name].append(time.perf_counter() - began)
    if rank == 0:
        medians = {name: statistics.median(each) for name, each in seconds.items()}
        Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(medians))


def main():
    import pytest

    from tests.support.campaigns import Project

    for name, (nodes, shards) in LAYOUTS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            pytest.MonkeyPatch.context() as patch,
            contextlib.closing(Project(Path(folder), patch)) as project,
        ):
            command = ["python", __file__, str(shards)]
            keys = {"nodes": nodes, "ranks_per_node": shards, "outputs": {"result": "metrics"}}
            project.write({"train": {"command": command, **keys}})
            project.run()
            on, off = (project.result()[key] for key in ("with", "without"))
        added = f"{1000 * (on - off):.1f} ms, or {on / off - 1:.2%}"
        print(f"{name}: {on:.4f} s against {off:.4f} s: {added}; load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    train(int(sys.argv[1])) if sys.argv[1:] else main()
