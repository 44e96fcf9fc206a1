"""The CPU time that the Lightning adapter adds to a step: python benchmarks/lightning_adapter_cost.py

One process trains a model of 40 weight tensors, by turns with and without the adapter. The ranks exchange at
every step, as they do when a step takes 100 ms or more. The least time of each kind counts.
"""

import logging
import time
import warnings

import lightning.pytorch as pl
import torch

from benchmarks.adapter_setup import compare
from campaign.frameworks.lightning import adapter
from campaign.node.trainer.job import TrainerJob

STEPS = 300


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def milliseconds_a_step(folder):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(max_steps=STEPS, enable_checkpointing=False, accelerator="cpu", **quiet)
    began = time.process_time()
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(STEPS, 8)))
    return 1000 * (time.process_time() - began) / STEPS


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    adapter.install(pl, job := TrainerJob("lightning"))
    compare(job, milliseconds_a_step)
