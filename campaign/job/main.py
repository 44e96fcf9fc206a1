"""A job's life. Its script runs `python -m campaign.chain.job RUN_DIR STAGE SLOT`, which calls `main`.

The job marks its slot as started, takes the stage's lease, queues its successor, and runs attempts until it
has a reason to leave. Then it records that reason, and starts whatever has become ready.

Its threads, all started by `node/threads.py`:

- The main thread launches and ends attempts, and makes every decision about hosts and the stage's end.
- `heartbeats` serves the nodes' agents. It never touches the disk, so a slow one makes no node look dead.
- `output` copies the command's output to the log, and feeds the log readers and the loss guard.
- `checkpoints` verifies, commits and prunes checkpoints while the ranks run.
- `reconcile` talks to the scheduler: it keeps the successor queued, and starts other stages.
- `allocation` asks the scheduler whether the job's time limit has moved, or it is being preempted.
- `lease` looks whether a later job has taken over, and `stuck-watcher` whether the main thread still runs.
- `tensorboard` and `wandb` each feed a process that copies the stored metrics to that tracker.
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
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk_space import wait_for_disk_space
from campaign.base.errors import CampaignError
from campaign.base.job_log import JobLog, logging_to
from campaign.base.storage import OutageWaiter, StorageUnavailable, optional, retrying, waiting_with
from campaign.chain.job_status import scheduler_of
from campaign.chain.last_round import last_round
from campaign.chain.notify import notify
from campaign.chain.reconcile import is_outdated
from campaign.chain.reconcile_thread import ReconcileThread
from campaign.chain.stage_run import StageRun
from campaign.chain.stalls import tell_once
from campaign.chain.takeover import close_open_attempt, release_successor, take_lease
from campaign.checkpoints.cleanup import clear_abandoned_saves, free_copies_read_by
from campaign.job.allocation_watcher import AllocationWatcher
from campaign.job.budget_limit import BudgetLimit
from campaign.job.exit_conditions import ExitConditions
from campaign.job.lease_holder import LeaseHolder
from campaign.job.node_checks import NodeChecks
from campaign.job.outages import OutageLimit
from campaign.job.retry_loop import RetryLoop
from campaign.job.setup_undo import export_undo
from campaign.job.stuck_watcher import StuckWatcher
from campaign.job.tracking.trackers import Trackers
from campaign.journal.events import JobLeft
from campaign.journal.layout import RunDir
from campaign.journal.lease import Lease, Superseded
from campaign.journal.state import State
from campaign.node.threads import log_failures
from campaign.policy.attention import Alarm
from campaign.policy.job_exit import OWN_FAILURE_CODE, STORAGE_FAILURE_CODE, JobExit
from campaign.spec.requests import may_chain
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.launching import Machine
from campaign_providers.jobs import SchedulerError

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
        export_undo(directory, version)
        self._run = StageRun(self._state, version, number, allocation.job)
        log.debug("This is the campaign %s.", directory.name)  # a notification needs it, even with no disk
        self._log = retrying(JobLog)(directory.log(stage, number))
        self._budget = BudgetLimit(self._state, self._slot)
        self._reconciler = ReconcileThread(self._state, self._slot, self._budget.update)
        self._watcher = StuckWatcher(self.tell_stalled, self._abandon)
        self._at_exit = contextlib.ExitStack()
        self._lost_nodes = self._wants_mail = False

    @property
    def has_successor(self) -> bool:
        return self._reconciler.has_successor

    def _tell_chain_ends(self, reason: str) -> None:
        tell_once(self._run.dir, self._run.version, Alarm(reason), self._allocation.job, is_last_word=True)

    def tell_stalled(self, reason: str) -> None:
        """For when the storage fails or hangs, so it records nothing."""
        notify(self._run.dir, self._run.version, "stalled", {"reason": reason, "job": self._allocation.job})

    def _abandon(self) -> None:
        """The agents end their ranks when this process has gone, and the successor takes over."""
        os._exit(OWN_FAILURE_CODE)

    def run(self) -> int:
        with logging_to(self._log), self._watcher, self._at_exit:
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
                    self._tell_chain_ends(
                        f"Its job failed and left no successor: {type(error).__name__}: {error}. "
                        "`campaign run FILE --repair` queues one."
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
            allocated=self._budget.charged_since(self._scheduler, job),
        ):
            was_rerun = self._slot.outcome == "started"
            log.info("Job %s %s, and leaves.", job, "was rerun" if was_rerun else "is not needed")
            if was_rerun:  # it must not count as the chain's working job
                self._record_exit(JobExit("signalled", "The scheduler reran the job."))
            self._submit_next()
            return int(self._wants_mail)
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
        return 1 if leaving.kind in ("failed", "unfinished") or self._wants_mail else 0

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
            self._tell_chain_ends(status.reason)
        if status.state != "ready":
            return JobExit("stopped", status.reason)
        if is_outdated(self._state, self._slot):
            return JobExit("updated", "The stage was updated, and needs another job.")
        return self._budget.reason_not_to_train()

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
        run = self._run.latest()
        run = replace(run, short_walltime=self._budget.short_walltime(run.stage))
        return self._budget.explain(self._run_attempts(run, lease, was_released), run.stage)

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
        machine = Machine.of(self._allocation.hosts, stage.site, stage.nodes)
        agents = retrying(AgentPool)(machine, slot.folder, stage.watchdog.node, failover)

        def confirm_lease() -> None:
            if not self._watcher.is_stuck:
                agents.confirm_lease()

        holder = LeaseHolder(lease, confirm_lease)
        allocation = AllocationWatcher(
            self._scheduler,
            self._allocation,
            self._began,
            self._budget.asked_walltime(run.version.stage),
            signals=lambda: agents.signals + int(self._signalled.is_set()),
        )
        conditions = ExitConditions(
            allocation,
            self._signalled,
            is_superseded=lambda: holder.superseded,
            is_outdated=lambda: is_outdated(self._state, slot),
            budget_limit=self._budget.limit,
        )
        nodes = NodeChecks(agents, self._scheduler_answers, self._reconciler.request)
        loop = RetryLoop(run, holder, conditions, nodes, self._log, self._reconciler.request)
        trackers = Trackers(run, holder.is_superseded)
        self._at_exit.callback(trackers.close)  # last, so that the chain never waits for a tracker
        with contextlib.closing(agents), self._reconciler, holder:
            leaving = loop.run(fence_first=not was_released)
            trackers.finish()
            if lost := {*nodes.lost, *agents.silent(machine.hosts, 3 * agents.beat)}:
                self._lost_nodes = True
                with optional("record the lost hosts"):
                    slot.record_lost_hosts(lost)
        if loop.ranks_are_gone and (was_released or loop.has_launched):
            holder.lease.release()
        return allocation.with_time_given(leaving)

    def _scheduler_answers(self) -> bool:
        if self._allocation.deadline is None and not self._run.stage.site.scheduler_plugin.starts_ranks:
            return True  # it has never answered, as where nodes lack its commands, and launches do without it
        job = self._allocation.job
        return retrying(self._scheduler.status)([job])[job].state != "unknown"

    def _record_exit(self, leaving: JobExit) -> None:
        log.info("Leaving. %s", leaving.reason)
        self._run.record(JobLeft(kind=leaving.kind, reason=leaving.reason, seconds=leaving.seconds))

    def _submit_next(self) -> None:
        self._wants_mail = last_round(self._state, self._slot)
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
