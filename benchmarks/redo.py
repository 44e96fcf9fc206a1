"""Time from a fault until the lost step is done again, beside the peers: the second part of `make bench`.

    [PEERS=FOLDER] python -m benchmarks.redo [NAME...]

Rank 1 of a Hugging Face Trainer is killed in the middle of the 50th step after a save. Names pick rows, and
`cost` what `checkpoints.on_failure` adds to a step. Exits 1 if a target is missed. Linux only.
"""

import contextlib
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.restart import spread
from benchmarks.restart_launchers import Contestant, Run, campaign_run, contestants

TRAINER = Path(__file__).with_name("redo_trainer.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
PEERS = ("torchrun-best", "ft-best", "ezpz")
ON = {"checkpoints": {"on_failure": True}}
OURS = {
    "warm": Contestant("campaign run, warm", campaign_run(restart="warm", **ON)),
    "cold": Contestant("campaign run, cold", campaign_run(restart="cold", **ON)),
}
KILLS, PATIENCE, COST_SECONDS = 3, 240, 60  # a peer is killed once, as that takes it a minute
MOST_TIME, MOST_COST = 0.1, 0.005


def await_both(run, event, since=0.0):
    """When the later rank got there."""
    give_up = time.monotonic() + PATIENCE
    while time.monotonic() < give_up:
        run.read()
        times = {
            stamp.rank: stamp.time for stamp in run.stamps if stamp.event == event and stamp.time > since
        }
        if len(times) == 2:
            return max(times.values())
        time.sleep(0.1)
    sys.exit(f"No {event} in {PATIENCE} s:\n{(run.folder / 'output').read_text()[-3000:]}")


def strike(contestant, kills):
    """For each kill: the seconds until that step was done, and the steps that were begun again."""
    with contextlib.closing(Run(contestant, OFFLINE, TRAINER)) as run:
        for step in range(150, 150 + 100 * kills, 100):
            await_both(run, f"began-{step - 2}")
            victim, began = run.rank(1), await_both(run, f"began-{step}")
            time.sleep(max(0, began + 0.5 - time.monotonic()))
            killed = time.monotonic()
            victim.kill()
            done = await_both(run, f"ended-{step}", killed)
            again = {s.event for s in run.stamps if s.event.startswith("began") and killed < s.time < done}
            yield done - killed, len(again)


def step_cost():
    """Without and with it: a step's median and least seconds, and rank 0's CPU seconds in all its threads.

    Both run at once, so the machine's drift falls on both.
    """
    with contextlib.ExitStack() as stack:
        stages = (Contestant("", campaign_run(**keys)) for keys in ({}, ON))
        env = OFFLINE | {"ALL_PACED": "1"}
        runs = [stack.enter_context(contextlib.closing(Run(stage, env, TRAINER))) for stage in stages]
        for run in runs:
            await_both(run, "ended-3")
        before = [_used(run) for run in runs]
        time.sleep(COST_SECONDS)
        after = [_used(run) for run in runs]
    for (old_ends, old_cpu), (ends, cpu) in zip(before, after, strict=True):
        steps = [later - earlier for earlier, later in itertools.pairwise(ends[len(old_ends) - 1 :])]
        yield statistics.median(steps), min(steps), (cpu - old_cpu) / len(steps)


def _used(run):
    """When rank 0's steps ended, and its CPU time."""
    run.read()
    ends = [stamp.time for stamp in run.stamps if stamp.event.startswith("ended") and stamp.rank == 0]
    return ends, sum(run.rank(0).cpu_times()[:2])


def main(names):
    known = {name: each for name, each in contestants().items() if name in PEERS} | OURS
    if unknown := set(names) - {*known, "cost"}:
        sys.exit(f"Unknown or not installed: {', '.join(unknown)}. There are {', '.join(known)} and cost.")
    names, medians, verdicts = names or [*known, "cost"], {}, []
    print(f"{os.cpu_count()} cores. Seconds: median (least to most).\n")
    print("| Launcher | Kills | Steps done again | Kill until the lost step is done | Load |")
    print("|---|---|---|---|---|", flush=True)
    for name in (name for name in names if name != "cost"):
        seconds, steps = zip(*strike(known[name], KILLS if name in OURS else 1), strict=True)
        medians[name] = statistics.median(seconds)
        cells = [known[name].title, len(seconds), max(steps), spread(seconds, "{:.1f}")]
        print(f"| {' | '.join(map(str, cells))} | {os.getloadavg()[0]:.1f} |", flush=True)
    if peers := [medians[name] for name in PEERS if name in medians]:
        for name in (name for name in OURS if name in medians):
            share = medians[name] / min(peers)
            print(f"\n{OURS[name].title}: {share:.3f} of the best peer's time.", end="")
            if name == "warm":
                verdicts.append(share <= MOST_TIME)
                print(f" The target is {MOST_TIME}.", end="")
    if "cost" in names:
        without, with_it = step_cost()
        print(f"\n\n| A step, at load {os.getloadavg()[0]:.1f} | Without | With `on_failure` | Added |")
        print("|---|---|---|---|")
        for title, off, on in zip(("median", "quickest", "CPU time"), without, with_it, strict=True):
            print(f"| {title} | {off:.4f} | {on:.4f} | {(on - off) / without[0]:+.2%} |")
        verdicts.append(with_it[0] / without[0] - 1 <= MOST_COST)
        print(f"\nThe target for the median is {MOST_COST:.1%}.", end="")
    print("" if all(verdicts) else "\nMISSED")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
