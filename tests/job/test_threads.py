"""An exception on any thread of a job is logged, and costs neither the trainer nor the chain."""

import sys
import threading

import pytest

from campaign.chain import notify, reconcile_thread
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.job import retry_loop, stuck_watcher
from campaign.job.lease_holder import LeaseHolder
from campaign.job.loss_monitor import LossMonitor
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.supervisor.heartbeat_server import HeartbeatServer
from tests.storage.life import Life
from tests.support.campaigns import TOY
from tests.support.toy import expected

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PLACES = {
    "checkpoints": (CheckpointCommitter, "commit_new"),
    "reconcile": (reconcile_thread, "reconcile"),
    "lease": (LeaseHolder, "look"),
    "stuck-watcher": (stuck_watcher.StuckWatcher, "look"),
    "output": (LossMonitor, "take"),
    "heartbeat server": (HeartbeatServer, "_drop_unidentified"),
}


def fail_once(owner, name, happened, on_main_thread=False):
    original = getattr(owner, name)

    def failing(*arguments, **keywords):
        if (
            threading.current_thread() is threading.main_thread()
        ) == on_main_thread and not happened.exists():
            happened.touch()
            raise RuntimeError("injected")
        return original(*arguments, **keywords)

    setattr(owner, name, failing)


def live(tmp_path, prepare):
    """The trainer goes on until the fault has happened, and another stage follows it."""
    command = f"{sys.executable} {TOY} --steps 10 --until {tmp_path / 'happened'}"
    stages = {"train": {"command": command}, "next": {"command": command, "inputs": {"x": "train"}}}
    life = Life(tmp_path / "life", real_ranks=True, stages=stages, prepare=prepare)
    return life, lambda: State(RunDir(life.directory))


@pytest.mark.parametrize("thread", PLACES)
def test_an_exception_on_a_thread(tmp_path, thread):
    def prepare():
        stuck_watcher.LOOK_SECONDS = reconcile_thread.ROUND_SECONDS = 0.05
        fail_once(*PLACES[thread], tmp_path / "happened")

    life, read = live(tmp_path, prepare)
    life.run()
    state = read()
    assert f"The {thread} thread failed, and goes on: RuntimeError('injected')" in life.logs()
    assert [state.status(name).state for name in ("train", "next")] == ["done", "done"]
    assert [attempt.action for attempt in state.history.stage("train").attempts] == ["finish"]
    result = state.run.committed_outputs(state.plans.stages["train"])["result"].read()
    assert result["value"] == expected(result["step"])
    assert max(state.history.generation(state.plans.stages["train"]).checkpoints) == result["step"] // 5 * 5


def test_an_exception_in_a_notification(tmp_path):
    (tmp_path / "happened").touch()
    life, read = live(tmp_path, lambda: fail_once(notify, "_run_command", tmp_path / "told"))
    life.run()
    assert "The hook for `finished` failed: injected" in life.logs()
    assert (read().status("next").state, life.notes("told")) == ("done", ["finished"])


def test_a_failure_of_our_own_code_is_called_that_and_the_successor_goes_on(tmp_path):
    (tmp_path / "happened").touch()
    life, read = live(tmp_path, lambda: fail_once(retry_loop, "finish_attempt", tmp_path / "failed", True))
    life.run(exit_codes=(0, 1))
    first, second = read().history.stage("train").attempts
    assert (first.cause, first.reason) == ("internal", "The job itself failed: RuntimeError: injected.")
    assert (second.slot, second.resumed_from, second.action) == (2, 10, "finish")


def test_the_user_hears_of_the_end_even_if_the_job_dies_as_it_commits(tmp_path):
    (tmp_path / "happened").touch()

    def prepare():
        from campaign.job import attempt_end

        fail_once(attempt_end, "StageDone", tmp_path / "failed", on_main_thread=True)

    life, read = live(tmp_path, prepare)
    life.run(exit_codes=(0, 1))
    assert (life.notes("told"), len(read().history.stage("train").attempts)) == (["finished"] * 2, 1)
