"""python -m benchmarks.soak [--faults 100] [--seed 1] [--folder DIR]

Needs root. The seed fixes the order of the faults; where each lands in a step is left to the machine.
"""

import argparse
import contextlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.soak.faults import FAULTS, Scene, schedule
from benchmarks.soak.verdict import judge, weights
from benchmarks.soak.witness import Witness
from tests.support.campaigns import Project
from tests.support.cluster import slurm_cluster

WORLD = 2
STEPS_A_FAULT = {"pretrain": 12, "sft": 12, "grpo": 6}  # so that faults strike all three
PATIENCE_SECONDS = 600  # for progress after a fault
SECONDS_A_FAULT = 90  # bounds the whole


def stages(faults):
    shared = {
        "nodes": WORLD,
        "spares": 1,
        "walltime": "70s",  # about as long as the faults let a job live
        "exclude_for": "20s",  # the soak mends a node at once, and has few
        "watchdog": {"node": "6s", "step": "10s"},
        "checkpoints": {"every": "1s", "keep": 4},
        "env": {"OMP_NUM_THREADS": "1"},
    }
    found = {
        "data": {
            "function": "campaign_recipes.demo:write_data",
            "launch": "once",
            "outputs": dict.fromkeys(("pretrain", "sft", "grpo", "test"), "dataset"),
        }
    }
    model = {}
    for name, steps in STEPS_A_FAULT.items():
        inputs = {"data": f"data.{name}", **model}
        found[name] = {"recipe": name, "inputs": inputs, "with": {"steps": steps * faults}, **shared}
        model = {"model": f"{name}.hf"}
    return found


def await_progress(scene):
    """Until a running attempt commits another checkpoint. False at the campaign's end."""
    state, since = scene.project.state(), time.time()

    def found():
        state.refresh()
        for name in STEPS_A_FAULT:
            for attempt in state.history.stage(name).attempts[-1:]:
                saved = state.history.generation(state.plans.stages[name]).committed_at.values()
                if attempt.ended is None and attempt.progressed and max(saved) > since:
                    scene.stage, scene.attempt = name, attempt
                    return "progress"
        return not state.status("grpo").can_go_on and "end"

    return scene.project.wait(found, "progress", PATIENCE_SECONDS) == "progress"


def inject(scene, deck):
    done, began = Counter(), time.monotonic()
    bound = began + PATIENCE_SECONDS + SECONDS_A_FAULT * len(deck)
    while deck and time.monotonic() < bound and await_progress(scene):
        time.sleep(scene.chance.random() / 2)  # so that it lands anywhere in a step or a save
        name = deck.pop(0)
        where = f"{scene.stage}, job {scene.attempt.job}, attempt {scene.attempt.number}"
        print(f"{time.monotonic() - began:5.0f} s  {done.total() + 1:3} {name} ({where})", flush=True)
        if FAULTS[name][1](scene):
            done[name] += 1
        else:
            deck.insert(1, name)
    return done


def undisturbed_weights(folder, faults):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Project(folder, patch)) as project:
        project.write(stages(faults))
        return weights(project.run())


@contextlib.contextmanager
def small_disk(project):
    """The run directory gets a file system of its own, which can be filled."""
    runs = project.dir.parent
    runs.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "soak", runs], check=True)
    try:
        yield
    finally:
        shutil.copytree(
            runs, project.root / "record", symlinks=True, ignore=shutil.ignore_patterns("ballast")
        )
        subprocess.run(["umount", "--lazy", runs], check=True)


def soak(folder, faults, seed):
    for part in ("undisturbed", "disturbed"):
        (folder / part).mkdir(parents=True)
    began = time.monotonic()
    expected = undisturbed_weights(folder / "undisturbed", faults)
    print(f"The undisturbed run took {time.monotonic() - began:.0f} s.", flush=True)
    with contextlib.ExitStack() as stack:
        project = Project(folder / "disturbed", stack.enter_context(pytest.MonkeyPatch.context()))
        stack.enter_context(small_disk(project))
        slurm = stack.enter_context(slurm_cluster(5, CLUSTER_SLURMD_TIMEOUT="300"))
        stack.callback(project.close)
        project.use(slurm.env)
        scene, witness = Scene(project, slurm, random.Random(seed)), Witness(project, WORLD)
        project.start(stages(faults), site="slurm")
        witness.start()
        done = inject(scene, schedule(faults, scene.chance))
        while await_progress(scene):
            pass
        with contextlib.suppress(AssertionError):
            project.wait(lambda: not project.processes() and not slurm.queue("PD,R,CG"), "the end", 120)
        witness.done.set()
        findings = judge(scene, witness, expected)
        histories = project.state().history.stages.values()
    attempts = [attempt for history in histories for attempt in history.attempts]
    done["walltime"] = sum(attempt.cause == "walltime" for attempt in attempts)
    findings[f"at least {faults} faults struck"] = [done.total()] * (done.total() < faults)
    if faults >= 100:  # a shorter soak may end before any job has run out of time
        findings["every kind struck"] = [name for name in (*FAULTS, "walltime") if not done[name]]
    print(", ".join(f"{name}: {count}" for name, count in done.most_common()))
    jobs = {attempt.job for attempt in attempts}
    print(
        f"{done.total()} faults, {len(attempts)} attempts, {len(jobs)} jobs, "
        f"{(time.monotonic() - began) / 60:.0f} min; longest overlap of ranks {witness.longest_overlap:.1f} s"
    )
    for claim, wrong in findings.items():
        print(f"{'FAILED' if wrong else 'ok':<6} {claim}", *wrong, sep="\n         ")
    return any(findings.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where the run directories are left")
    given = parser.parse_args()
    folder = (given.folder or Path(tempfile.mkdtemp(prefix="soak-"))).resolve()
    print(f"The run directories are under {folder}.", flush=True)
    sys.exit(soak(folder, given.faults, given.seed))
