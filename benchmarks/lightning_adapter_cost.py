"""The CPU time that the Lightning adapter adds to a step: python benchmarks/lightning_adapter_cost.py

One process trains a model of 40 weight tensors, by turns with and without the adapter. The ranks exchange at
every step, as they do when a step takes 100 ms or more. The least time of each kind counts.
"""

import json
import logging
import os
import tempfile
import time
import warnings

import lightning.pytorch as pl
import torch

from campaign.frameworks.lightning import adapter
from campaign.node.trainer import protocol, run
from campaign.node.trainer.job import TrainerJob

STEPS, ROUNDS = 300, 7


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def milliseconds_a_step(job, followed):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"version": protocol.VERSION, "owner": "train", "claims": folder, "folder": folder}
        os.environ[protocol.VARIABLE] = json.dumps({**settings, "orders_saves": True})
        os.environ.update(CAMPAIGN_CHECKPOINTS=folder, CAMPAIGN_STOP_FILE=f"{folder}/stop")
        job.aside = not followed
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = pl.Trainer(max_steps=STEPS, enable_checkpointing=False, accelerator="cpu", **quiet)
        began = time.process_time()
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(STEPS, 8)))
        assert job.aside != followed
        return 1000 * (time.process_time() - began) / STEPS


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    run.MOST_STEPS_UNEXCHANGED = 1
    adapter.install(pl, job := TrainerJob("lightning"))
    rounds = [(milliseconds_a_step(job, False), milliseconds_a_step(job, True)) for _ in range(ROUNDS)]
    without, with_it = map(min, zip(*rounds, strict=True))
    print(f"{without:.2f} ms a step without, {with_it:.2f} ms with: {with_it - without:.2f} ms more")
