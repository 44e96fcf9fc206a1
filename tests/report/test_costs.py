"""The cost of the rest, and when the disk will be full."""

import os

import pytest

from campaign.artifacts.manifest import write_manifest
from campaign.cli.view import status_lines
from campaign.journal.progress_file import ProgressReport, write_progress
from campaign.report.status import describe
from campaign.spec.stage import Budget, Checkpoints
from tests.report.staged import EPOCH, SWAPPED, Staged

GB = 10**9


@pytest.fixture
def running(tmp_path, monkeypatch, fake_clock):
    """A stage at step 400 of 4,000, which saves 1 GB each 100 steps and seconds. 10 GB are free."""

    def status(**keys):
        fake_clock.seconds = EPOCH + 400 - fake_clock.now()
        staged = Staged(tmp_path / "run")
        staged.declare("later")
        staged.declare(nodes=8, spares=2, **keys)
        staged.job(0, 0, is_running=True)
        staged.attempt(0, None, None, saves=[(step, step) for step in (100, 200, 300, 400)])
        staged.run.checkpoint_folder(staged.declared).mkdir()
        staged.run.manifests("train", 1).mkdir()
        write_manifest(staged.run.checkpoint_manifest("train", 1, 400), {"files": {"w": {"size": GB}}})
        write_progress(
            staged.run.progress_file("train"), ProgressReport(1, EPOCH + 400, step=400, total=4000, rate=1)
        )
        monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1, 0, 0, 10 * GB, 0, 0, 0, 0, 0)))
        return describe(staged.state, {})

    return status


def test_the_rest_is_priced_where_it_is_known_and_named_where_it_is_not(running):
    status = running(budget=Budget(node_hours=5))
    assert status["to_finish"] == {"node_hours": 10, "unknown": ["later"]}
    assert "At this rate the budget of train runs out before its last step." in status["warnings"]
    text = " ".join(line for line, _ in status_lines(status, 200))
    assert "1.11 spent; about 10 more to finish; the cost of finishing later is not known yet" in text
    assert "10.0 GB free" in text


def test_the_last_step_outlasts_a_relaunch_but_not_an_update(tmp_path):
    staged = Staged(tmp_path / "run")
    staged.declare()
    staged.job(0, 0, is_running=True)
    staged.attempt(0, 50, SWAPPED, total=4000)
    staged.attempt(60, None, None)
    assert describe(staged.state, {})["stages"]["train"]["total_steps"] == 4000
    staged.declare(command="python train.py --steps 8000")
    assert describe(staged.state, {})["stages"]["train"]["total_steps"] is None


@pytest.mark.parametrize(
    ("checkpoints", "full_in", "is_warned"),
    [
        ({}, 1000, True),
        ({"keep": 3}, None, False),
        ({"keep": 30}, 1000, True),
        ({"keep": 2, "keep_every": 1000}, 9000, False),
    ],
)
def test_the_disk_fills_net_of_pruning(running, checkpoints, full_in, is_warned):
    status = running(checkpoints=Checkpoints(**checkpoints))
    assert status["disks"][0]["full_in_s"] == (full_in and pytest.approx(full_in, rel=0.01))
    assert any("is full before the end" in warning for warning in status["warnings"]) == is_warned
