"""Hugging Face's Trainer in whole campaigns: on a real Slurm, with a bad row, and sharded."""

import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.support.cluster import slurm_cluster
from tests.trainers import faults
from tests.trainers.test_hf import SCRIPT, exported, script_stage

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1800)]


def until_done(project, *names):
    for name in names:
        faults.until_ended(project, name)
        assert project.stage(name)["state"] == "done", project.notes()


def steps(project, stage):
    return [row["step"] for row in project.trace("step", stage=stage)]


@pytest.fixture
def slurm(project):
    with slurm_cluster(CLUSTER_SLURMD_TIMEOUT="300") as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


@pytest.mark.slurm
def test_a_script_that_never_saves_crosses_three_walltimes_on_slurm_and_repeats_no_step(project, slurm):
    faults.prepare(project, *SCRIPT)
    # The long grace ends each job halfway, and lets a trainer that was slow to start still save.
    stage = script_stage(max_steps=40) | {"walltime": "3m", "grace": "90s"}
    stages = {
        "train": faults.with_faults(stage, walltime=[5, 16, 27]) | {"watchdog": "off"},
        "undisturbed": stage | {"adapter": "off", "walltime": "20m"},
    }
    project.start(stages, site="slurm")
    until_done(project, *stages)
    *interrupted, last = project.stage()["attempts"]
    assert len({attempt["job"] for attempt in [*interrupted, last]}) >= 4
    assert {attempt["action"] for attempt in interrupted} == {"handover"}
    assert steps(project, "train") == list(range(1, 41))
    assert exported(project, "train") == exported(project, "undisturbed")


def test_a_row_that_turns_the_weights_to_nan_is_rolled_back_and_skipped_in_each_epoch(project):
    faults.prepare(project, "hf_bad_row.py")
    told = project.root / "told"
    stage = {
        "command": "python hf_bad_row.py",
        "preload": ["transformers.trainer"],
        "outputs": {"model": {"type": "directory", "from": "out/final"}},
        "notify": {"command": f"cat >> {told}"},
    }
    project.start({"train": stage})
    until_done(project, "train")
    model = project.stage()["outputs"]["model"]
    assert load_file(Path(model) / "model.safetensors")["weight"].item() == pytest.approx(3, abs=0.01)
    assert project.stage()["step"] == 200
    skipped = re.findall(r"skipped\s+steps (\d+) to (\d+)", project.cli("artifacts", "lineage", model).stdout)
    assert [((int(first) - 1) // 100, first == last) for first, last in skipped] == [(0, True), (1, True)]
    assert f"steps {skipped[0][0]} to {skipped[0][0]} are skipped" in told.read_text()


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_a_sharded_model_is_saved_on_a_stop_resumed_branched_and_made_to_skip(project, strategy):
    faults.prepare(project, "hf_sharded.py", *SCRIPT)
    stage = script_stage() | {"command": f"python hf_sharded.py {strategy}"}
    branch = faults.with_faults(stage, skip=6) | {"inputs": {"start_from": "train@20"}}
    stages = {
        "train": faults.with_faults(stage, stop=11) | {"checkpoints": {"on_failure": True}},
        "branch": branch | {"after": "train"},
        "undisturbed": stage | {"adapter": "off", "after": "branch"},
    }
    project.start(stages)
    faults.until_traced(project, "stop")
    project.cli("stop", "train")
    project.wait(lambda: not project.live_jobs(), "the queue to empty")
    project.run("--detach")
    until_done(project, *stages)

    def before(step, stage):
        return project.trace("step", stage=stage, step=step)[-1]["weights"]

    assert steps(project, "train") == list(range(1, 31))
    assert exported(project, "train") == exported(project, "undisturbed")
    assert before(1, "branch") == before(21, "train")
    assert before(5, "branch") != before(6, "branch") == before(7, "branch") != before(8, "branch")
    assert "Saving on failure is off, as the Trainer runs under" in project.cli("logs", "train").stdout
    assert "Skipping the batches of steps 6 to 6" in project.cli("logs", "branch").stdout
