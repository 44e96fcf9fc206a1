"""The job's side of a tracker, with a stand-in for the tracker's library."""

import os
import subprocess
import sys

import pytest

from campaign.chain.stage_run import StageRun
from campaign.job.lease_holder import LeaseHolder
from campaign.job.tracking.trackers import Trackers
from campaign.journal.lease import newest_lease
from tests.report.staged import FINISHED, Staged, steady
from tests.support.waiting import wait_for


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that comes first on the path of the job and of its tracker."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    return site


@pytest.fixture
def run(tmp_path):
    staged = Staged(tmp_path / "run")
    staged.declare(tensorboard=False, wandb={"enabled": True, "mode": "offline"})
    staged.job(0, 0)
    staged.attempt(0, 20, FINISHED, steady(0, 0, 10))
    return StageRun(staged.state, staged.declared)


def test_a_busy_tracker_is_ended_without_a_warning_once_a_successor_has_the_lease(run, site):
    began = site / "began"
    (site / "wandb.py").write_text(
        f"import os, time\nos.symlink(str(os.getpid()), '{began}')\ntime.sleep(600)"
    )
    lease = newest_lease(run.dir.leases("train")).take_next(1, "1")
    with (holder := LeaseHolder(lease, lambda: None)):
        trackers = Trackers(run, holder.is_superseded)
    trackers.finish()
    wait_for(began.is_symlink, "the tracker to be busy")
    lease.take_next(2, "2")
    wait_for(lambda: not os.path.exists(f"/proc/{began.readlink()}"), "the tracker to be ended")
    trackers.close()
    assert not run.generation.warnings


def test_a_tracker_outlives_a_signal_to_its_job_while_it_starts(run, site):
    (site / "sitecustomize.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    (site / "wandb.py").write_text("raise RuntimeError('it has got this far')")
    Trackers(run, lambda: False).close()
    assert "it has got this far" in run.generation.warnings["wandb"]


def test_the_last_rows_get_a_second_try(run, site):
    (site / "wandb.py").write_text(f"import os; os.mkdir({str(site / 'tried')!r}); os._exit(1)")
    Trackers(run, lambda: False).close()
    assert "FileExistsError" in run.generation.warnings["wandb"]


def test_a_folder_with_a_trackers_name_is_no_package(run, site):
    (site / "wandb").mkdir()
    Trackers(run, lambda: False).close()
    assert run.generation.warnings["wandb"].endswith(": pip install wandb.")


def test_a_tracker_leaves_if_its_job_died_before_it_had_started():
    command = [sys.executable, "-m", "campaign.job.tracking.process", "wandb", str(os.getppid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as tracker:
        assert tracker.wait() == 1
