"""The smallest training framework: its state is the sum of the batches that it has learned from."""

import json
import math
import os
import time
from pathlib import Path


class Loop:
    def __init__(self, total, folder="out", save_every=None, keep=None, bad_batch=None, on_step=None):
        self.total, self.folder, self.save_every, self.keep = total, folder, save_every, keep
        self.bad_batch, self.on_step = bad_batch, on_step
        self.step, self.weight = 0, 0.0

    def fit(self, resume=None):
        if resume:
            self.load(resume)
        self.started()
        while self.step < self.total:
            self.step += 1
            loss = self.update()
            with open(os.environ["TRACE"], "a") as trace:
                trace.write(json.dumps({"event": "step", "step": self.step, "folder": self.folder}) + "\n")
            time.sleep(0.02)
            if self.save_every and self.step % self.save_every == 0:
                self.save_own()
            self.stepped(loss)
            if self.on_step:
                self.on_step(self.step)

    def started(self):
        pass

    def stepped(self, loss):
        pass

    def update(self):
        self.weight += math.nan if self.step == self.bad_batch else self.step
        return 0 * self.weight + 1 + 9 / (1 + self.weight / 20)

    def own_saves(self):
        return sorted(Path(self.folder).glob("toy-*"), key=lambda path: int(path.name[4:]))

    def save_own(self):
        self.write(f"{self.folder}/toy-{self.step}")
        for old in self.own_saves()[: -self.keep] if self.keep else ():
            for file in old.iterdir():
                file.unlink()
            old.rmdir()

    def write(self, path):
        os.makedirs(path, exist_ok=True)
        Path(path, "state.json").write_text(json.dumps([self.step, self.weight]))
        Path(path, "END").write_text("1")

    def load(self, path):
        self.step, self.weight = json.loads(Path(path, "state.json").read_text())
