"""Lightning's ways of starting ranks and of sharding a model, each stopped in mid-epoch and resumed."""

import pytest

from tests.trainers import faults
from tests.trainers.test_lightning import WARM

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(1500)]

STEPS, STOP_AT = 12, 3


@pytest.mark.parametrize(
    ("strategy", "keys"),
    [("ddp", {}), ("ddp_spawn", {"launch": "once"}), ("fsdp", WARM), ("fsdp2", WARM)],
    ids=["own subprocesses", "spawn", "fsdp", "fsdp2"],
)
def test_a_stop_repeats_no_step_and_changes_no_weight(project, strategy, keys):
    faults.prepare(project, "lightning_tiny.py")
    stage = {"command": f"python lightning_tiny.py --steps {STEPS} --devices 2 --strategy {strategy}", **keys}
    stages = {
        "train": faults.with_faults(stage, stop=STOP_AT) | {"grace": 120, "walltime": "1h"},
        "undisturbed": stage | {"after": "train", "adapter": "off"},
    }
    project.start(stages)
    faults.until_traced(project, "stop")
    project.cli("stop", "train")
    faults.until_ended(project, "train")
    project.wait(lambda: not project.live_jobs(), "the queue to empty")
    stopped = project.stage()
    assert (stopped["state"], project.trace("export")) == ("stopped", []), project.notes()
    assert STOP_AT <= stopped["checkpoint"]["step"] < STEPS
    assert "Traceback" not in project.notes()

    project.start(stages)
    for name in stages:
        faults.until_ended(project, name)
        assert project.stage(name)["state"] == "done", project.notes()
    ours, theirs = (
        [(row["step"], row["weights"], row["ranks"]) for row in project.trace("step", stage=name)]
        for name in stages
    )
    assert ours == theirs
    assert [(step, ranks) for step, _, ranks in ours] == [(step, 2) for step in range(1, STEPS + 1)]
