"""A job's life. Its script runs `python -m campaign.chain.job RUN_DIR STAGE SLOT`, which calls `main`.

The job marks its slot as started, takes the stage's lease, queues its successor, and runs attempts until it
has a reason to leave. Then it records that reason, and starts whatever has become ready.

Its threads, all started by `node/threads.py`:

- The main thread launches and ends attempts, and makes every decision about hosts and the stage's end.
- `heartbeats` serves the nodes' agents. It never touches the disk, so a slow one makes no node look dead.
- `output` copies the command's output to the log, and feeds the log readers and the loss guard.
- `checkpoints` verifies, commits and prunes checkpoints while the ranks run.
- `reconcile` talks to the scheduler: it keeps the successor queued, and starts other stages.
- `lease` looks whether a later job has taken over, and `stuck-watcher` whether the main thread still runs.
- A `notification` thread runs each hook.

They share a `State`, whose snapshots are immutable. The main thread logs an exception on any of them, and
the thread goes on. While ranks run, the main thread never waits for storage. All else waits out an outage.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from campaign.base import clock, liveness
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk_space import wait_for_disk_space
from campaign.base.errors import CampaignError
from campaign.base.job_log import JobLog, logging_to
from campaign.base.storage import OutageWaiter, StorageUnavailable, optional, retrying, waiting_with
from campaign.chain.job_status import scheduler_of
from campaign.chain.notify import notify
from campaign.chain.reconcile import is_outdated, reconcile
from campaign.chain.reconcile_thread import ReconcileThread
from campaign.chain.stage_run import StageRun
from campaign.chain.takeover import close_open_attempt, release_successor, take_lease, waiting_successors
from campaign.checkpoints.cleanup import clear_abandoned_saves, free_copies_read_by
from campaign.job.exit_conditions import ExitConditions
from campaign.job.lease_holder import LeaseHolder
from campaign.job.node_checks import NodeChecks
from campaign.job.outages import OutageLimit
from campaign.job.retry_loop import RetryLoop
from campaign.job.stuck_watcher import StuckWatcher
from campaign.journal.events import JobLeft
from campaign.journal.layout import RunDir
from campaign.journal.lease import Lease, Superseded
from campaign.journal.state import State
from campaign.node.threads import log_failures
from campaign.policy.job_exit import OWN_FAILURE_CODE, STORAGE_FAILURE_CODE, JobExit
from campaign.spec.requests import may_chain
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.launching import Machine
from campaign_providers.jobs import SchedulerError

LAST_TRIES_SECONDS = 300  # to leave a chain behind while the scheduler does not answer

log = logging.getLogger(__name__)


class ChainedJob:
    """One job of a stage's chain, from its start in the allocation to its exit code."""

    def __init__(self, directory: RunDir, stage: str, number: int, signalled: threading.Event) -> None:
        self._began, self._signalled = clock.now(), signalled
        self._state = State(directory, writer=f"{stage}-{number}")
        self._slot = self._state.own_slot(stage, number)
        self._scheduler = scheduler_of(directory, self._slot)
        allocation = retrying(self._scheduler.allocation)()
        if allocation is None:
            raise CampaignError("this is not inside a job: start a campaign with `campaign run`")
        self._allocation = allocation
        version = self._state.version_in(self._slot.intent["revision"], stage)
        self._run = StageRun(self._state, version, number, allocation.job)
        log.debug("This is the campaign %s.", directory.name)  # a notification needs it, even with no disk
        self._log = retrying(JobLog)(directory.log(stage, number))
        self._reconciler = ReconcileThread(self._state, self._slot)
        self._watcher = StuckWatcher(self.tell_stalled, self._abandon)
        self._lost_nodes = False

    @property
    def has_successor(self) -> bool:
        return self._reconciler.has_successor

    def tell_stalled(self, reason: str) -> None:
        notify(self._run.dir, self._run.version, "stalled", {"reason": reason, "job": self._allocation.job})

    def _abandon(self) -> None:
        """The agents end their ranks when this process has gone, and the successor takes over."""
        os._exit(OWN_FAILURE_CODE)

    def run(self) -> int:
        with logging_to(self._log), self._watcher:
            try:
                return self._run_in_slot()
            except StorageUnavailable as error:
                log.error("Leaving. %s", error)
                with optional("record why the job leaves"):
                    self._run.record(JobLeft(kind="storage", reason=str(error)))
                return STORAGE_FAILURE_CODE
            except Exception as error:
                log.error("The job itself failed, and cannot record that.", exc_info=error)
                if not self.has_successor:
                    self.tell_stalled(
                        f"Its job failed and left no successor: {type(error).__name__}: {error}."
                    )
                return OWN_FAILURE_CODE
            finally:
                log_failures()

    def _run_in_slot(self) -> int:
        job = self._allocation.job
        wait_for_disk_space(self._slot.folder, self._signalled)
        if not self._slot.set_outcome(
            "started",
            job=job,
            order=self._state.commands.last,
            time=self._began,
            deadline=self._allocation.deadline,
            hosts=self._allocation.hosts,
        ):
            was_rerun = self._slot.outcome == "started"
            log.info("Job %s %s, and leaves.", job, "was rerun" if was_rerun else "is not needed")
            if was_rerun:  # it must not count as the chain's working job
                self._record_exit(JobExit("signalled", "The scheduler reran the job."))
            self._submit_next()
            return 0
        log.info(
            f"Job {job} of {self._run.name} has started. Cancelling it only starts the next; "
            f"to end the chain: campaign stop --dir {self._run.dir.path}"
        )
        try:
            leaving = self._work()
        except Superseded as error:
            log.info("Leaving: %s.", error)
            return 0
        except StorageUnavailable:
            raise
        except Exception as error:
            leaving = self._own_failure(error)
        if leaving.kind != "superseded":
            self._record_exit(leaving)
            self._submit_next()
        if leaving.kind == "done":
            with optional("free what the stage no longer needs"):
                clear_abandoned_saves(self._run)
                free_copies_read_by(self._run)
        return 1 if leaving.kind in ("failed", "unfinished") else 0

    def _own_failure(self, error: Exception) -> JobExit:
        """The successor tries again, so an error of ours costs this allocation and no more."""
        log.error("The job itself failed.", exc_info=error)
        reason = f"The job itself failed: {type(error).__name__}: {error}."
        self._state.refresh()
        if any(attempt.slot == self._slot.number for attempt in self._run.attempts[-1:]):
            close_open_attempt(self._state, self._run.name, Diagnosis("software", Cause.INTERNAL, reason))
        return JobExit("unfinished", reason)

    def _reason_not_to_run(self) -> JobExit | None:
        self._state.refresh()
        status = self._state.status(self._run.name)
        if status.state == "done":
            return JobExit("done", "The stage is done.")
        if self._state.plans.lost:
            self.tell_stalled(status.reason)
        if status.state != "ready":
            return JobExit("stopped", status.reason)
        if is_outdated(self._state, self._slot):
            return JobExit("updated", "The stage was updated, and needs another job.")
        return None

    def _work(self) -> JobExit:
        if leaving := self._reason_not_to_run():
            return leaving
        taken = take_lease(self._state, self._slot, self._signalled)
        if taken is None:
            return JobExit("yielded", "An earlier job of this stage is still running.")
        lease, was_released = taken
        if not self._reason_not_to_run():  # the last holder may have finished as it lost the lease
            self._reconciler.run_once()
        if leaving := self._reason_not_to_run():
            if was_released:
                lease.release()
            return leaving
        return self._run_attempts(self._run.latest(), lease, was_released)

    def _run_attempts(self, run: StageRun, lease: Lease, was_released: bool) -> JobExit:
        stage, slot = run.stage, self._slot
        if not may_chain(stage):
            log.info("Jobs may not submit others here. `campaign run --repair` continues the chain.")
        failover = (
            sys.executable,
            "-P",
            "-m",
            "campaign.chain.rescue",
            str(run.dir.path),
            run.name,
            str(slot.number),
        )
        machine = Machine.of(self._allocation.hosts, stage.site)
        agents = retrying(AgentPool)(machine, slot.folder, stage.watchdog.node, failover)

        def confirm_lease() -> None:
            if not self._watcher.is_stuck:
                agents.confirm_lease()

        holder = LeaseHolder(lease, confirm_lease)
        conditions = ExitConditions(
            min(self._allocation.deadline or float("inf"), self._began + stage.walltime),
            self._signalled,
            is_superseded=lambda: holder.superseded,
            is_outdated=lambda: is_outdated(self._state, slot),
        )
        nodes = NodeChecks(agents, self._scheduler_answers, self._reconciler.request)
        loop = RetryLoop(run, holder, conditions, nodes, self._log, self._reconciler.request)
        with contextlib.closing(agents), self._reconciler, holder:
            leaving = loop.run(fence_first=not was_released)
            self._lost_nodes = bool(nodes.lost or agents.silent(machine.hosts, 3 * agents.beat))
        if loop.ranks_are_gone and (was_released or loop.has_launched):
            holder.lease.release()
        return leaving

    def _scheduler_answers(self) -> bool:
        job = self._allocation.job
        return retrying(self._scheduler.status)([job])[job].state != "unknown"

    def _record_exit(self, leaving: JobExit) -> None:
        log.info("Leaving. %s", leaving.reason)
        self._run.record(JobLeft(kind=leaving.kind, reason=leaving.reason))

    def _submit_next(self) -> None:
        """Start what has become ready, and withdraw what is not needed any more."""
        self._state.restore_records()
        give_up, pause = clock.monotonic() + LAST_TRIES_SECONDS, 2.0
        while (result := reconcile(self._state, own=self._slot)).unanswered and clock.monotonic() < give_up:
            if waiting_successors(self._state, self._slot):
                break  # which will do all this
            liveness.tick()
            pause = min(2 * pause, 30)
            clock.sleep(pause)
        for slot in result.submitted:
            log.info("Queued job %s for %s.", slot.job, slot.stage)
        for stage, error in result.errors.items():
            log.warning("Could not queue a job for %s: %s `campaign run --repair` will.", stage, error)
            if not any(slot.job and not slot.outcome for slot in self._state.slots(stage)):
                self.tell_stalled(
                    f"No job could be queued for {stage}: {error} `campaign run --repair` queues one."
                )
        if self._lost_nodes:
            release_successor(self._state, self._slot)


def main(run_dir: str, stage: str, number: str) -> int:
    for name in list(os.environ):  # a campaign may have been started from another's stage
        if name.startswith(("CAMPAIGN_INPUT_", "CAMPAIGN_OUTPUT_")):
            del os.environ[name]
    signalled = threading.Event()
    for warning in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: signalled.set())
    job: ChainedJob | None = None

    def tell_user(reason: str) -> None:
        if job:  # until the plan has been read, we do not know how
            job.tell_stalled(reason)

    limit = OutageLimit(signalled, lambda: job is not None and job.has_successor, tell_user)
    try:
        with waiting_with(OutageWaiter(limit.keep_waiting)):
            job = ChainedJob(RunDir(Path(run_dir)), stage, int(number), signalled)
            return job.run()
    except (CampaignError, SchedulerError, StorageUnavailable) as error:
        print(f"campaign: {error}", file=sys.stderr)
        return STORAGE_FAILURE_CODE if isinstance(error, StorageUnavailable) else 1
