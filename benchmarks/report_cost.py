"""The time and memory that `campaign report` takes for a month of steps, one a second.

python -m benchmarks.report_cost [--rows N] [--attempts N] [--metrics N ...]

With no metrics the run directory is as the first release stored it: a loss and a gradient norm in each row.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from campaign.base import clock
from campaign.journal.metrics import MetricWriter
from tests.report.staged import EPOCH, FINISHED, SWAPPED, Staged
from tests.support.clock import FakeClock

NAMES = ("reward", "lr", "tokens_per_second", "mfu", "kl")
SPIKE = 987.0
SAVE_EVERY, REDONE = 1800, 300  # steps


def write_run(path: Path, rows: int, attempts: int, metrics: int) -> None:
    staged, rng, length = Staged(path), random.Random(0), rows // attempts
    names = [*NAMES, *(f"metric_{n}" for n in range(metrics))][:metrics]
    staged.declare(nodes=64, spares=2)
    for index in range(attempts):
        began, start, is_last = index * (length + 200), index * (length - REDONE), index == attempts - 1
        steps = range(start + 1, start + length + 1)
        saves = [(began + 60 + step - start, step) for step in reversed(steps[-REDONE - 1 :: -SAVE_EVERY])]
        staged.job(began, began, left=began + length + 100)
        staged.attempt(began, began + length + 90, FINISHED if is_last else SWAPPED, [], saves, start or None)
        writer = MetricWriter(staged.run.metrics("train", index + 1))
        with open(staged.run.curve("train", index + 1), "a") as curve, clock.replaced_by(now := FakeClock()):
            for step in steps:
                loss = SPIKE if step == length // 2 else 2 + 9 / step**0.5 + rng.random() / 10
                moment = round(EPOCH + began + 60 + step - start + rng.random() / 10, 3)
                curve.write(f"{moment},{step},{loss},{rng.random()}\n")
                now.sleep(1)
                writer.add(step, {name: SPIKE if loss == SPIKE else rng.random() for name in names})
                if step % 10_000 == 0:
                    writer.flush()
        writer.flush(is_last=True)


def measure(path: Path) -> str:
    command = [sys.executable, "-m", "campaign", "report", "--dir", str(path)]
    began = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    wall, page = time.monotonic() - began, (path / "report.html").stat().st_size
    assert status == 0
    first = json.loads(subprocess.check_output([*command, "--json"]))["stages"]["train"]["attempts"][0]
    curves = [first["curve"], *(curve for name, curve in first["metrics"].items() if name != "grad_norm")]
    assert all(max(value for _, value in curve["points"]) == SPIKE for curve in curves), "a spike was lost"
    cpu, memory = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    return f"{cpu:.1f} s of CPU, {wall:.1f} s in all, {memory:.0f} MB; the page is {page / 1e3:.0f} kB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_600_000)
    parser.add_argument("--attempts", type=int, default=48)
    parser.add_argument("--metrics", type=int, nargs="+", default=[0, 5], help="besides the loss and norm")
    options = parser.parse_args()
    for metrics in options.metrics:
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder) / "run", options.rows, options.attempts, metrics)
            print(
                f"{options.rows:,} rows, {metrics} more metrics: {measure(Path(folder) / 'run')}", flush=True
            )


if __name__ == "__main__":
    main()
