"""The CPU time that the torchtitan adapter adds to a step, with the ranks exchanging at every step.

    export PYTHONPATH=.venv/torchtitan:examples/torchtitan SUMS=/tmp/sums
    python examples/torchtitan/make_data.py $SUMS
    torchrun --nproc-per-node 2 benchmarks/torchtitan_cost.py

It runs torchtitan's own loop with the forward and backward passes left out, as their noise would hide the
difference. No agent listens, so the reports are encoded and not sent.
"""

import tempfile
import time

import on_cpu  # noqa: F401

# isort: split
import tiny_llama
import torch
from torchtitan.distributed import utils

from benchmarks.adapter_setup import pose_as_job
from campaign.frameworks.torchtitan.adapter.loop import TitanLoop
from campaign.node.trainer.job import TrainerJob

STEPS = 1000


def main():
    folder = tempfile.mkdtemp()
    pose_as_job(folder)
    config = tiny_llama.pretrain()
    config.training.steps, config.dump_folder, config.checkpointer.load_only = STEPS, folder, True
    trainer = config.build()
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)

    def train_step(batches):
        utils.clip_grad_norm_([weight], 1.0)
        trainer.engine.num_completed_steps += 1
        trainer.metrics_processor.logger.log({f"metric {n}": 0.5 for n in range(20)}, 1)

    def milliseconds(train):
        trainer.engine.num_completed_steps, began = 0, time.process_time()
        train()
        return 1000 * (time.process_time() - began) / STEPS

    trainer.train_step = train_step
    job = TrainerJob("torchtitan")
    plain = milliseconds(trainer.train)
    followed = milliseconds(lambda: TitanLoop(trainer, job).train(trainer.train))
    assert not job.aside
    print(f"{plain:.3f} ms a step alone, {followed:.3f} ms with the adapter: {followed - plain:.3f} ms more")
    trainer.close()


if __name__ == "__main__":
    main()
