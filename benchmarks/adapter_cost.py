"""The CPU time that the adapter adds to a step of Hugging Face's Trainer: python -m benchmarks.adapter_cost

One process trains a linear layer, by turns with and without the adapter. It looks for orders and reports to
a socket at every step, which a run does only when a step takes 200 ms or more. The least time of each kind
counts.
"""

import json
import os
import socket
import tempfile
import threading
import time

import torch
import transformers.trainer
from transformers import PrinterCallback, Trainer, TrainingArguments

from campaign.frameworks.hf import adapter
from campaign.node.trainer import protocol, run
from campaign.node.trainer.job import TrainerJob

STEPS, ROUNDS = 500, 7


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def receive_reports(folder, received):
    """In the agent's place."""
    os.environ.update(CAMPAIGN_AGENT=f"{folder}/agent", CAMPAIGN_HOST="here")
    server = socket.create_server(f"{folder}/agent-here", family=socket.AF_UNIX)
    threading.Thread(target=lambda: received.extend(server.accept()[0].makefile()), daemon=True).start()


def milliseconds_a_step(job, followed):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"version": protocol.VERSION, "owner": "train", "claims": folder, "folder": folder}
        os.environ[protocol.VARIABLE] = json.dumps({**settings, "orders_saves": True})
        os.environ.update(CAMPAIGN_CHECKPOINTS=folder, CAMPAIGN_STOP_FILE=f"{folder}/stop")
        job.aside = not followed
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(folder, max_steps=STEPS, per_device_train_batch_size=1, **quiet)
        trainer = Trainer(Model(8, 8), args, train_dataset=[{"x": x} for x in torch.rand(STEPS, 8)])
        trainer.remove_callback(PrinterCallback)
        began = time.thread_time()
        trainer.train()
        assert job.aside != followed
        return 1000 * (time.thread_time() - began) / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    run.MOST_STEPS_UNEXCHANGED = 1
    adapter.install(transformers.trainer, job := TrainerJob("hf"))
    with tempfile.TemporaryDirectory() as sockets:
        receive_reports(sockets, received := [])
        rounds = [(milliseconds_a_step(job, False), milliseconds_a_step(job, True)) for _ in range(ROUNDS)]
    assert len(received) > STEPS * (ROUNDS - 1)
    without, with_it = map(min, zip(*rounds, strict=True))
    print(f"{without:.2f} ms a step without, {with_it:.2f} ms with: {with_it - without:.2f} ms more")
