"""Measures the loss guard on real curves, with faults laid over them, and on healthy synthetic ones.

    python -m benchmarks.guard_curves FOLDER [--held-out] [--seed N] [--verbose]

FOLDER holds pythia-SIZE-seedN.csv (step, loss) and bigscience-excerpts.csv; docs/guard.md has their sources.
"""

import argparse
import csv
import json
import random
import time
from collections import Counter
from itertools import groupby
from pathlib import Path
from statistics import median

from benchmarks import guard_shapes as shapes
from benchmarks.guard_shapes import Curve
from campaign.guard.watcher import LossGuard
from campaign.spec.stage import GuardSettings

INTERVALS = (1, 10, 50, 100)
HELD_OUT = ("160m-seed6", "160m-seed7", "160m-seed8", "410m-seed2")


def read(path: Path) -> Curve:
    with path.open() as file:
        return [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]


def untouched(curves: dict[str, Curve]) -> None:
    print("\nUntouched curves: rides/warnings/rollbacks at each logging interval", INTERVALS)
    for name, curve in curves.items():
        cells, start = [], time.process_time()
        for every in INTERVALS:
            counts = Counter(verdict.action for verdict in shapes.verdicts(curve, every))
            cells.append(f"{counts['ride']}/{counts['warn']}/{counts['rollback']}")
        cost = (time.process_time() - start) / sum(len(curve) / every for every in INTERVALS)
        print(f"  {name:12} {'  '.join(cells)}  {cost * 1e6:.0f} us a reading")


def overlaid(curves: dict[str, Curve], rng: random.Random, verbose: bool) -> None:
    delays: dict[str, list[int]] = {name: [] for name in shapes.FAULTS}
    caught: Counter[tuple[str, int]] = Counter()
    alarms: Counter[str] = Counter()
    places = [
        (name, onset)
        for name, curve in curves.items()
        if not name.startswith("14m")
        for onset in (
            rng.randrange(700, 1000),
            rng.randrange(2000, 4000),
            rng.randrange(4000, len(curve) - 1500),
        )
    ]
    for name, onset in places:
        past, future = curves[name][max(0, onset - 6000) : onset], curves[name][onset : onset + 1200]
        for every in INTERVALS:
            guard = LossGuard(GuardSettings())
            for step, loss in past:
                if step % every == 0:
                    guard.observe(step, loss)
            snapshot = json.loads(json.dumps(guard.snapshot()))
            for label, shape in (shapes.FAULTS | shapes.UPSETS).items():
                resumed = LossGuard.restore(GuardSettings(), snapshot)
                found = shapes.rollback(shapes.verdicts(shapes.overlay(future, shape, onset), every, resumed))
                if label in shapes.UPSETS:
                    wrong = found is not None
                    alarms[label] += wrong
                else:
                    wrong = not shapes.in_time(found, onset)
                    caught[label, every] += not wrong
                    delays[label] += [found.step - onset] if found else []
                if wrong and verbose:
                    print(f"  {label}, {name} at {onset}, every {every}: {found}")
    print(f"\nFaults rolled back in time and to the right place, of {len(places)} at each interval")
    for label, delay in delays.items():
        cells = " ".join(f"{caught[label, every]:3}" for every in INTERVALS)
        print(f"  {label:24} {cells}  at all: {len(delay):3}  median delay {median(delay or [0]):.0f}")
    runs = len(places) * len(INTERVALS)
    print(f"  in all: {caught.total()} of {runs * len(shapes.FAULTS)}")
    print(f"\nHarmless upsets rolled back: {alarms.total()} of {runs * len(shapes.UPSETS)} {dict(+alarms)}")


def synthetic(seeds: range, verbose: bool) -> None:
    alarms: Counter[str] = Counter()
    runs = 0
    for name in shapes.HEALTHY:
        for seed in seeds:
            curve = shapes.healthy(name, 5000, seed)
            for steps, every in [(30, 1), (300, 1), (300, 10), *((5000, every) for every in INTERVALS)]:
                found = shapes.rollback(shapes.verdicts(curve[:steps], every))
                runs += 1
                alarms[name] += found is not None
                if found and verbose:
                    print(f"  {name}, seed {seed}, {steps} steps, every {every}: {found}")
    print(f"\nHealthy synthetic runs rolled back: {alarms.total()} of {runs} {dict(+alarms)}")


def bigscience(path: Path) -> None:
    """The excerpts have 3 to 11 rows, so each gets 1,000 steps at its first row's values, with 1% noise."""
    print("\nBigScience excerpts: as they end, and if the last loss is held for 400 steps")
    with path.open() as file:
        for episode, group in groupby(csv.DictReader(file), key=lambda row: row["episode"]):
            rows = [(int(row["step"]), float(row["loss"]), float(row["grad_norm"])) for row in group]
            rng, (first, loss, norm), last = random.Random(0), rows[0], rows[-1]
            every = rows[1][0] - first
            past = [(step, rng.gauss(loss, loss / 100), norm) for step in range(first - 1000, first, every)]
            held = [(step, *last[1:]) for step in range(last[0] + every, last[0] + 400, every)]
            for readings in (past + rows, past + rows + held):
                guard = LossGuard(GuardSettings())
                said = filter(None, [*(guard.observe(*reading) for reading in readings), guard.finish()])
                print(f"  {episode:15}", [(v.action, v.step, v.to_step) for v in said])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", action="store_true", help="the curves that were not tuned on")
    parser.add_argument("--seed", type=int, help="of the onsets and the synthetic runs")
    parser.add_argument("--verbose", action="store_true", help="list every wrong answer")
    options = parser.parse_args()
    paths = {path.stem.removeprefix("pythia-"): path for path in sorted(options.folder.glob("pythia-*.csv"))}
    curves = {name: read(path) for name, path in paths.items() if (name in HELD_OUT) == options.held_out}
    if not curves:
        parser.error(f"{options.folder} has no pythia-*.csv")
    seed = int(options.held_out) if options.seed is None else options.seed
    untouched(curves)
    overlaid(curves, random.Random(seed), options.verbose)
    synthetic(range(100 * seed, 100 * seed + 10), options.verbose)
    bigscience(options.folder / "bigscience-excerpts.csv")


if __name__ == "__main__":
    main()
