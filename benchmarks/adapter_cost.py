"""The CPU time that the adapter adds to a step of Hugging Face's Trainer: python -m benchmarks.adapter_cost

One process trains a linear layer, by turns with and without the adapter. It looks for orders and reports to
a socket at every step, which a run does only when a step takes 200 ms or more. The least time of each kind
counts.
"""

import os
import socket
import tempfile
import threading
import time

import torch
import transformers.trainer
from transformers import PrinterCallback, Trainer, TrainingArguments

from benchmarks.adapter_setup import ROUNDS, compare
from campaign.frameworks.hf import adapter
from campaign.node.trainer.job import TrainerJob

STEPS = 500


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def receive_reports(folder, received):
    """In the agent's place."""
    os.environ.update(CAMPAIGN_AGENT=f"{folder}/agent", CAMPAIGN_HOST="here")
    server = socket.create_server(f"{folder}/agent-here", family=socket.AF_UNIX)
    threading.Thread(target=lambda: received.extend(server.accept()[0].makefile()), daemon=True).start()


def milliseconds_a_step(folder):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    args = TrainingArguments(folder, max_steps=STEPS, per_device_train_batch_size=1, **quiet)
    trainer = Trainer(Model(8, 8), args, train_dataset=[{"x": x} for x in torch.rand(STEPS, 8)])
    trainer.remove_callback(PrinterCallback)
    began = time.thread_time()
    trainer.train()
    return 1000 * (time.thread_time() - began) / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    adapter.install(transformers.trainer, job := TrainerJob("hf"))
    with tempfile.TemporaryDirectory() as sockets:
        receive_reports(sockets, received := [])
        compare(job, milliseconds_a_step)
    assert len(received) > STEPS * (ROUNDS - 1)
