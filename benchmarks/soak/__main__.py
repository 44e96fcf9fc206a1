"""python -m benchmarks.soak [--faults 200] [--seed 1] [--only WORD...] [--folder DIR] [--beside DIR]

Needs root and gcc. The seed fixes the order of the faults; where each lands in a step is left to the machine.
Each run has a cluster of its own, so runs with different seeds are independent, and their faults add up.
"""

import argparse
import contextlib
import random
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.soak.faults import FAULTS, schedule
from benchmarks.soak.scene import PATIENCE_SECONDS, STEPS_A_FAULT, Period, Scene
from benchmarks.soak.verdict import judge_so_far, judge_the_end, weights
from benchmarks.soak.witness import Witness
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.report.status import current_status
from tests.support.campaigns import Project
from tests.support.cluster import slurm_cluster
from tests.support.faulty_storage import FaultyStorage, build_library

TRAINER = Path(__file__).with_name("trainer.py")
WORLD = 2
REPORT_EVERY = 10  # faults
SECONDS_A_FAULT = 90  # bounds the whole


def stages(faults):
    shared = {
        "nodes": WORLD,
        "spares": 1,
        "walltime": "70s",  # about as long as the faults let a job live
        "exclude_for": "20s",  # the soak mends a node at once, and has few
        "watchdog": {"node": "6s", "step": "10s"},
        # The steps are so short that the save on failure and the mirror have to be asked for.
        "checkpoints": {"every": "1s", "keep": 4, "on_failure": True},
        "env": {"OMP_NUM_THREADS": "1", "CAMPAIGN_MIRROR_SECONDS": "0.1"},
    }
    found = {
        "data": {
            "function": "campaign_recipes.demo:write_data",
            "launch": "once",
            "outputs": dict.fromkeys(("pretrain", "sft", "grpo", "test"), "dataset"),
        }
    }
    found["trainer"] = {
        "command": f"python {shlex.quote(str(TRAINER))} {STEPS_A_FAULT['trainer'] * faults}",
        "outputs": {"hf": {"type": "hf-checkpoint", "from": "out/final"}},
        "preload": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
        **shared,
    }
    model = {}
    for name in ("pretrain", "sft", "grpo"):
        has_replicas = name != "sft"  # which keeps a mirror
        found[name] = {
            "recipe": name,
            "inputs": {"data": f"data.{name}", **model},
            "with": {"steps": STEPS_A_FAULT[name] * faults, "shards": 1 if has_replicas else WORLD},
            "after": "trainer",
            **shared,
        }
        model = {"model": f"{name}.hf"}
    return found


def inject(scene, witness, deck):
    began, count = time.time(), len(deck)
    bound = began + PATIENCE_SECONDS + SECONDS_A_FAULT * count
    training = scene.await_progress()
    while deck and training and time.time() < bound:
        time.sleep(scene.chance.random() / 2)  # so that it lands anywhere in a step or a save
        fault = Period(deck.pop(0))
        where = f"{scene.stage}@{scene.step}, job {scene.attempt.job}, attempt {scene.attempt.number}"
        print(f"{fault.began - began:5.0f} s  {len(scene.struck) + 1:3}/{count} {fault.name} ({where})")
        scene.struck.append(fault)
        if not (struck := FAULTS[fault.name].strike(scene)):
            deck.insert(len(deck) if scene.stage == "trainer" else 1, scene.struck.pop().name)
        training = scene.await_progress()
        fault.ended = time.time()
        if struck and deck and len(scene.struck) % REPORT_EVERY == 0:
            report(scene, judge_so_far(scene, witness))


def attempts_of(scene):
    return [attempt for stage in scene.project.state().history.stages.values() for attempt in stage.attempts]


def report(scene, findings):
    print(f"\n{'Fault':<22} Times  Seconds to the next checkpoint: median, longest")
    for name in FAULTS:
        if took := [min(f.ended, time.time()) - f.began for f in scene.struck if f.name == name]:
            print(f"{name:<22} {len(took):5} {statistics.median(took):5.0f} {max(took):5.0f}")
    attempts = attempts_of(scene)
    print(
        f"{len(scene.struck)} faults, {len(attempts)} attempts, {len({a.job for a in attempts})} jobs, "
        f"of which {sum(a.cause == 'walltime' for a in attempts)} reached their walltime"
    )
    tried = [a for a in attempts if a.failure_save_seconds is not None]
    print(f"{sum(a.failure_save_step is not None for a in tried)} of {len(tried)} saves on failure were made")
    for claim, wrong in findings.items():
        print(f"{'FAILED' if wrong else 'ok':<6} {claim}", *wrong, sep="\n         ")
    print()


def undisturbed_weights(folder, faults):
    if folder.exists():
        return weights(current_status(State(RunDir(folder / "project" / "runs" / "demo"))))
    folder.mkdir()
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


def soak(folder, faults, kinds, seed, beside):
    (folder / "disturbed").mkdir(parents=True)
    began = time.monotonic()
    expected = undisturbed_weights((beside or folder) / "undisturbed", faults)
    print(f"The undisturbed run took {time.monotonic() - began:.0f} s.")
    with contextlib.ExitStack() as stack:
        project = Project(folder / "disturbed", stack.enter_context(pytest.MonkeyPatch.context()))
        stack.enter_context(small_disk(project))
        slurm = stack.enter_context(slurm_cluster(5, CLUSTER_SLURMD_TIMEOUT="300"))
        stack.callback(project.close)
        storage = FaultyStorage(build_library(folder), project.dir.parent, folder / "storage-control")
        project.use(slurm.env | storage.env)
        scene, witness = Scene(project, slurm, storage, random.Random(seed)), Witness(project, WORLD)
        project.start(stages(faults), site="slurm")
        witness.start()
        try:
            inject(scene, witness, schedule(faults, kinds, scene.chance))
            print("No more faults. The campaign runs to its end.")
            while scene.await_progress():
                pass
        except (AssertionError, KeyboardInterrupt) as error:
            report(scene, judge_so_far(scene, witness) | {"it ran to its end": [str(error) or "interrupted"]})
            return True
        with contextlib.suppress(AssertionError):
            project.wait(lambda: not project.processes() and not slurm.queue("PD,R,CG"), "the end", 120)
        witness.done.set()
        findings = judge_so_far(scene, witness) | judge_the_end(scene, expected)
        struck = len(scene.struck)
        findings[f"all {faults} faults struck"] = [f"only {struck}"] if struck < faults else []
        if faults >= 100:  # a shorter soak may end before any job has run out of time
            ran_out = any(attempt.cause == "walltime" for attempt in attempts_of(scene))
            findings["a job reached its walltime"] = [] if ran_out else ["none did"]
        report(scene, findings)
    print(
        f"It took {(time.monotonic() - began) / 60:.0f} min. "
        f"The longest overlap of ranks was {witness.longest_overlap:.1f} s."
    )
    return any(findings.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="the kinds with one of these in their name")
    parser.add_argument("--folder", type=Path, help="where the run directories are left")
    parser.add_argument("--beside", type=Path, help="an earlier folder of as many faults, to compare with")
    given = parser.parse_args()
    kinds = [name for name in FAULTS if any(word in name for word in given.only)]
    if not kinds:
        parser.error(f"the kinds of fault are: {', '.join(FAULTS)}")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # which still reports, and takes the cluster down
    folder = (given.folder or Path(tempfile.mkdtemp(prefix="soak-"))).resolve()
    print(f"The run directories are under {folder}.")
    sys.exit(soak(folder, given.faults, kinds, given.seed, given.beside))
