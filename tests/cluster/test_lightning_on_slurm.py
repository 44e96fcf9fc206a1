"""A Lightning script with its defaults on a real Slurm, whose variables and signals Lightning reads."""

import pytest

from tests.cluster.test_slurm import slurm  # noqa: F401
from tests.trainers import faults

pytestmark = [pytest.mark.slurm, pytest.mark.trainers, pytest.mark.timeout(1500)]

STEPS = 24  # an epoch has 16


@pytest.mark.usefixtures("slurm")
def test_it_crosses_walltimes_and_repeats_no_step(project):
    faults.prepare(project, "lightning_tiny.py")
    (project.folder / "hpc_ckpt_1.ckpt").write_text("left by a run of last year")
    command = f"python lightning_tiny.py --steps {STEPS}"
    short = {"walltime": "2m", "grace": "45s", "watchdog": {"step": "off"}, "limits": {"walltimes": 9}}
    stages = {
        # Slurm counts three nodes, of which two train.
        "train": faults.with_faults({"command": command, "nodes": 2, "spares": 1, **short}, walltime=[5, 19]),
        # Slurm counts one task, and Lightning is to start a second rank.
        "undisturbed": {"command": f"{command} --devices 2", "after": "train", "walltime": "30m"},
    }
    project.start(stages, site="slurm")
    for name in stages:
        faults.until_ended(project, name)
        assert project.stage(name)["state"] == "done", project.notes()

    attempts = project.stage()["attempts"]
    assert {attempt["action"] for attempt in attempts[:-1]} == {"handover"}
    assert len({attempt["job"] for attempt in attempts}) == len(attempts) >= 3
    ours, theirs = (
        [(row["step"], row["ranks"], row["weights"]) for row in project.trace("step", stage=name)]
        for name in stages
    )
    assert [row[:2] for row in ours] == [(step, 2) for step in range(1, STEPS + 1)]
    assert ours == theirs
    assert len(project.trace("export", stage="train")) == 1
    assert [path.name for path in project.folder.glob("hpc_ckpt*")] == ["hpc_ckpt_1.ckpt"]
