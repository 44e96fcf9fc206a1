"""python -m benchmarks.lost_steps [--faults 100] [--seed 1] [--slurm]

Strikes the pretrain recipe under 2 x 2 HSDP, at random moments and at each phase of a step, and counts the
steps that each fault costs, the one under way included. `--slurm` needs root.
"""

import argparse
import collections
import contextlib
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.soak.verdict import weights
from benchmarks.soak.witness import ranks_of
from tests.support.campaigns import Project
from tests.support.cluster import slurm_cluster

KINDS = ("kill", "kill", "freeze", "node loss")
PHASES = (
    "forward",
    "backward",
    "clipping",
    "before the barrier",
    "after the barrier",
    "after the update",
    "between steps",
    "periodic save",
)
STEPS_A_FAULT = 12
PATIENCE_SECONDS = 600


def stages(faults, notes):
    outputs = dict.fromkeys(("pretrain", "sft", "grpo", "test"), "dataset")
    arguments = {"steps": STEPS_A_FAULT * (faults + 2), "shards": 2, "save_every": 10, "batch_size": 4}
    train = {
        "recipe": "pretrain",
        "inputs": {"data": "data.pretrain"},
        "with": arguments,
        "nodes": 2,
        "ranks_per_node": 2,
        "preload": ["aimed"],
        "env": {"AIMED_FOLDER": str(notes), "OMP_NUM_THREADS": "1"},
        "checkpoints": {"on_failure": True},
        "watchdog": {"node": "8s", "step": "10s"},
        "exclude_for": "20s",
        "limits": dict.fromkeys(("attempts", "repeats", "jobs"), 10 * faults),  # it does die every few steps
    }
    data = {"function": "campaign_recipes.demo:write_data", "launch": "once", "outputs": outputs}
    return {"data": data, "train": train}


@contextlib.contextmanager
def new_project(folder):
    (folder / "notes").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Project(folder, patch)) as project:
        shutil.copy(Path(__file__).with_name("aimed.py"), project.folder)
        yield project


class Striker:
    def __init__(self, project, slurm, chance):
        self.project, self.slurm, self.chance = project, slurm, chance
        self.notes, self.state = project.root / "notes", project.state()

    def attempts(self):
        self.state.refresh()
        return self.state.history.stage("train").attempts

    def begun(self, attempt):
        path = self.notes / f"begun-{attempt.number}"
        return {int(line) for line in path.read_text().split()} if path.exists() else set()

    def await_training(self, after):
        def found():
            return next(
                (a for a in self.attempts()[after:] if a.ended is None and len(self.begun(a)) > 1), None
            )

        return self.project.wait(found, "training", PATIENCE_SECONDS)

    def strike(self, attempt, kind, phase):
        """Returns the node that Slurm has to take back, if any."""
        ranks = {int(each.info["environ"].get("RANK", -1)): each for each in ranks_of(self.project)}
        rank = self.chance.randrange(2 if kind == "node loss" and self.slurm else 0, 4)
        host, name = attempt.hosts[rank // 2], "SIGSTOP" if kind == "freeze" else "SIGKILL"
        others = self.processes_on(host) if kind == "node loss" else []
        if phase != "at random":
            fault = {"signal": name, "others": [each.pid for each in others]}
            (self.notes / "next").write_text(json.dumps(fault))
            (self.notes / "next").rename(self.notes / f"{phase}-{rank}")
            return None
        time.sleep(self.chance.random() / 3)
        if kind == "node loss" and self.slurm:
            self.slurm.do("kill-node", host)
            return host
        for process in others or [ranks[rank]]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.Signals[name])
        return None

    def processes_on(self, host):
        """A virtual node's agent, shims, warm parent and ranks."""
        return [
            each
            for each in self.project.processes()
            if host in (each.info["environ"].get("CAMPAIGN_HOST"), *each.info["cmdline"][-1:])
        ]


def inject(striker, faults):
    """Returns the steps that each fault has cost, by its kind and phase."""
    lost, chance = collections.defaultdict(list), striker.chance
    attempt = striker.await_training(0)
    for number in range(1, faults + 1):
        kind, phase = chance.choice(KINDS), chance.choice(("at random",) * 4 + PHASES)
        phase = "at random" if kind == "node loss" and striker.slurm else phase
        away = striker.strike(attempt, kind, phase)
        later = striker.await_training(attempt.number)
        if away:
            striker.slurm.do("revive-node", away)
        cost = max(striker.begun(attempt)) - (min(striker.begun(later)) - 1)
        lost[kind, phase].append(cost)
        print(f"{number:3} {kind}, {phase}: {cost} lost; attempt {later.number} from {later.resumed_from}")
        attempt = later
    return lost


def report(lost, attempts):
    print(f"\n{'':<20} Faults  That cost at most one step")
    for name in dict.fromkeys((*KINDS, "at random", *PHASES)):
        costs = [cost for key, some in lost.items() if name in key for cost in some]
        print(f"{name:<20} {len(costs):6} {sum(cost <= 1 for cost in costs):6}")
    costs = [cost for some in lost.values() for cost in some]
    seconds = [each.failure_save_seconds for each in attempts if each.failure_save_step]
    print(f"{'all':<20} {len(costs):6} {sum(cost <= 1 for cost in costs):6}")
    print(f"A save took {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s.")


def main(folder, faults, seed, on_slurm):
    with new_project(folder / "undisturbed") as project:
        project.write(stages(faults, project.root / "notes"))
        expected = weights(project.run())
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(slurm_cluster(4, CLUSTER_SLURMD_TIMEOUT="300")) if on_slurm else None
        project = stack.enter_context(new_project(folder / "disturbed"))
        found = stages(faults, project.root / "notes")
        if slurm:
            project.use(slurm.env)
            found["train"] |= {"spares": 1, "walltime": "2h"}
        project.start(found, site="slurm" if slurm else "local")
        striker = Striker(project, slurm, random.Random(seed))
        lost = inject(striker, faults)
        project.wait(lambda: project.stage()["state"] in ("done", "failed"), "the end", 10 * PATIENCE_SECONDS)
        report(lost, striker.attempts())
        is_identical = weights(project.until_settled()) == expected
    print(f"The weights are {'bit-identical' if is_identical else 'DIFFERENT'}.")
    return not is_identical


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--slurm", action="store_true")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    where = Path(tempfile.mkdtemp(prefix="lost-steps-"))
    print(f"The run directories are under {where}.")
    sys.exit(main(where, given.faults, given.seed, given.slurm))
