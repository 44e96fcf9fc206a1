"""Checkpoints that we cannot be sure of are neither moved, passed over nor resumed from in silence."""

import json
import shutil

import pytest

from tests.checkpoints.test_ownership import run_other, steps_in
from tests.checkpoints.test_store import fail_at_23, saved_steps
from tests.support.campaigns import toy

IN_RUN1 = (
    'mkdir -p "$CAMPAIGN_CHECKPOINTS/run1"; CAMPAIGN_CHECKPOINTS="$CAMPAIGN_CHECKPOINTS/run1" python toy.py'
)


def resumed_from(project):
    return [attempt["resumed_from"] for attempt in project.stage()["attempts"]]


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [True, False])
def test_a_trainer_that_saves_in_a_folder_that_another_campaign_once_claimed(project, deleted):
    other = json.loads(run_other(project, toy("--every 0", checkpoints={"path": "out/run1"})).stdout)["dir"]
    if deleted:
        shutil.rmtree(other)
    project.write({"train": toy(checkpoints={"path": "out"}) | {"command": f"{IN_RUN1} --fault exit:12"}})
    status = project.run(code=0 if deleted else 1)
    assert resumed_from(project) == ([None, 10] if deleted else [None])
    assert deleted or "has claimed" in status["stages"]["train"]["reason"]


@pytest.mark.slow
def test_one_save_higher_up_does_not_hide_the_series(project):
    stray = 'cp -r "$CAMPAIGN_CHECKPOINTS/run1/step-5" "$CAMPAIGN_CHECKPOINTS/step-6"'
    command = f"[ $CAMPAIGN_ATTEMPT != 2 ] || {stray}; {IN_RUN1} --fault exit:7 --fault exit:17:attempt=2"
    project.write({"train": toy() | {"command": command}})
    project.run()
    assert resumed_from(project) == [None, 5, 15]


@pytest.mark.slow
def test_a_rollback_to_the_start_does_not_resume_from_the_copy_of_the_best(project):
    folder = fail_at_23(project)
    shutil.copytree(folder / "step-20", folder / "best/step-20")
    project.cli("rollback", "train", "--to", "0")
    project.run()
    assert resumed_from(project)[-1] is None


def test_an_old_checkpoint_that_is_moved_in_while_it_trains_is_not_pruned(project):
    old = project.root / "step-7"
    foreign = f'mkdir {old}; touch -d 2020-01-01 {old}/.complete; mv {old} "$CAMPAIGN_CHECKPOINTS"'
    project.write({"train": toy(checkpoints={"keep": 1}) | {"command": f"{foreign}; python toy.py"}})
    project.run()
    assert saved_steps(project) == [5, 7, 20]


@pytest.mark.parametrize(
    ("refused", "tried", "left"), [("*-20", [20, 20, 15], 30), ("*-*", [20, 20, 15], 20)]
)
def test_a_whole_checkpoint_has_to_fail_twice_and_comes_back_if_an_older_one_fails_too(
    project, refused, tried, left
):
    error = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
    refusal = f'echo "Resuming from $CAMPAIGN_RESUME"; echo "{error}" >&2; exit 1'
    command = (
        f'case "$CAMPAIGN_RESUME" in {refused}) {refusal};; esac; python toy.py --steps 30 --fault exit:23'
    )
    project.write({"train": toy() | {"command": command}})
    project.run(code=None)
    assert (resumed_from(project)[1:], saved_steps(project)[-1]) == (tried, left)


def test_a_check_that_cannot_be_run_condemns_nothing(project):
    project.write({"train": toy("--fault exit:12", guard={"check": "./no-such-check"})})
    assert "cannot be run" in project.run(code=1)["stages"]["train"]["reason"]
    assert (saved_steps(project), resumed_from(project)) == ([5, 10], [None])


@pytest.mark.slow
def test_a_checkpoint_folder_that_is_away_loses_nothing(project):
    folder = fail_at_23(project)
    folder.rename(project.root / "away")
    assert "is gone" in project.run(code=1)["stages"]["train"]["reason"]
    (project.root / "away").rename(folder)
    project.run()
    assert (resumed_from(project)[-1], steps_in(folder)[:4]) == (20, [5, 10, 15, 20])
