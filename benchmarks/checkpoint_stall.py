"""What a checkpoint of about 800 MB costs a running training loop, beside torch's own ways of saving.

    python benchmarks/checkpoint_stall.py [--rounds 7] [--folder DIR]

Exits 1 if a target is missed. One rank with one thread trains on the CPU; the methods take turns.
"""

import argparse
import contextlib
import io
import math
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from campaign.train import Checkpointer, setup

MTBF = 13 * 3600
WIDTH, LAYERS = 1448, 32

Written = Callable[[], bool]


class Trainer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        for layer in self.model:
            nn.init.normal_(layer.weight, std=WIDTH**-0.5)  # keeps activations away from slow denormals
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self.steps = 0
        for _ in range(3):
            self.step()
        moments = [each[key] for each in self.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        self.tensors = [*(each.detach() for each in self.model.parameters()), *moments]
        self.size = sum(tensor.nbytes for tensor in self.tensors)
        self.checkpointer = Checkpointer(self.model, self.optimizer, folder=folder / "ours", keep=1)
        self.buffer: list[torch.Tensor] = []

    def step(self) -> float:
        started = time.perf_counter()
        self.optimizer.zero_grad(set_to_none=False)
        self.model(torch.randn(32, WIDTH)).square().mean().backward()
        self.optimizer.step()
        self.steps += 1
        return time.perf_counter() - started

    def copy(self) -> Written:
        self.buffer = self.buffer or [torch.empty_like(tensor) for tensor in self.tensors]
        for copy, tensor in zip(self.buffer, self.tensors, strict=True):
            copy.copy_(tensor)
        return lambda: True

    def ours(self) -> Written:
        before = len(self.checkpointer.saves)
        self.checkpointer.save(self.steps)
        return lambda: len(self.checkpointer.saves) > before

    def synchronous(self) -> Written:
        dcp.save(self._state(), checkpoint_id=self.folder / "theirs")
        return lambda: True

    def asynchronous(self) -> Written:
        return dcp.async_save(self._state(), checkpoint_id=self.folder / "theirs").done

    def stall(self, method: Callable[[], Written]) -> float:
        """Save, and train on until the write is done."""
        shutil.rmtree(self.folder / "theirs", ignore_errors=True)
        self.step()
        started = time.perf_counter()
        written = method()
        stall = time.perf_counter() - started
        while not written():
            self.step()
        return stall

    def _state(self) -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def throughput_lost(trainer: Trainer, interval: float) -> float:
    """Over one whole interval, against the pace of the steps that ran after the write had ended."""
    started, first = time.perf_counter(), trainer.steps
    written, undisturbed = trainer.ours(), []
    while time.perf_counter() - started < interval or not undisturbed:
        quiet, seconds = written(), trainer.step()
        undisturbed += [seconds] * quiet
    return 1 - (trainer.steps - first) * mean(undisturbed) / (time.perf_counter() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    setup("cpu")

    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        trainer = Trainer(Path(folder))
        before = peak_memory()
        first, *_ = (trainer.stall(trainer.ours) for _ in range(3))
        growth = (peak_memory() - before) / trainer.size
        methods = {
            "copy into a reused buffer": trainer.copy,
            "Checkpointer": trainer.ours,
            "dcp.save": trainer.synchronous,
            "dcp.async_save": trainer.asynchronous,
        }
        rounds = [[trainer.stall(method) for method in methods.values()] for _ in range(arguments.rounds + 1)]
        stalls = list(zip(*rounds[1:], strict=True))  # the first round touches new memory
        copy, ours, synchronous, _ = map(median, stalls)
        interval = math.sqrt(2 * ours * MTBF)
        lost = throughput_lost(trainer, interval)
        trainer.checkpointer.close()

    print(f"{trainer.size / 1e6:.0f} MB, torch {torch.__version__}, load average {os.getloadavg()[0]:.1f}")
    for name, times in zip(methods, stalls, strict=True):
        print(f"{name:26} stalls {median(times):.3f} s (from {min(times):.3f} to {max(times):.3f})")
    print(f"the Checkpointer's first save, which allocates, stalls {first:.3f} s")
    targets = {
        f"stall over a plain copy: {ours / copy:.2f} (at most 1.3)": ours / copy <= 1.3,
        f"dcp.save over stall: {synchronous / ours:.1f} (at least 6)": synchronous / ours >= 6,
        f"growth of peak memory: {growth:.2f} copies of the state (at most 1.1)": growth <= 1.1,
        f"throughput lost, saving every {interval:.0f} s: {lost:.1%} (under 5%)": lost < 0.05,
    }
    for line, met in targets.items():
        print("met   " if met else "MISSED", line)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
