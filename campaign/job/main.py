"""A job's life. The job script runs `python -m campaign.chain.job RUN_DIR STAGE LINK`."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from campaign.base.disk_space import is_full, wait_for_disk_space
from campaign.base.errors import CampaignError
from campaign.base.job_log import JobLog, logging_to
from campaign.chain.job_status import scheduler_of
from campaign.chain.reconcile import is_outdated, reconcile
from campaign.chain.reconcile_thread import ReconcileThread
from campaign.chain.takeover import release_successor, take_lease
from campaign.job.context import Post
from campaign.job.retry_loop import JobExit, RetryLoop
from campaign.journal.layout import RunDir
from campaign.journal.lease import Superseded
from campaign.journal.state import State
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.launching import Machine
from campaign_providers.jobs import SchedulerError

log = logging.getLogger("campaign.job")  # `__name__` is `__main__` here

LAST_TRIES_SECONDS = 300  # to leave a chain behind while the scheduler does not answer


class Job:
    def __init__(self, run: RunDir, stage: str, number: int) -> None:
        self.began = time.time()
        self.state = State(run, writer=f"{stage}-{number}")
        self.link = self.state.links(stage)[number - 1]
        self.declared = self.state.declared_in(self.link.intent["revision"], stage)
        self.scheduler = scheduler_of(run, self.link)
        self.log = JobLog(run.log(stage, number))
        self.signalled = threading.Event()
        self.lost_nodes = False

    def live(self) -> int:
        allocation = self.scheduler.allocation()
        if allocation is None:
            raise CampaignError("this is not inside a job: start a campaign with `campaign run`")
        self.allocation = allocation
        self._wait_for_room()
        if not self.link.seal(
            "started",
            job=allocation.job,
            order=self.state.orders.last,
            time=self.began,
            deadline=allocation.deadline,
            hosts=allocation.hosts,
        ):
            again = self.link.fate == "started"
            log.info(f"Job {allocation.job} {'was rerun' if again else 'is not needed'}, and leaves.")
            if again:  # it must not count as the chain's working job
                self._depart(JobExit("signalled", "The scheduler reran the job."))
            self._hand_on()
            return 0
        log.info(
            f"Job {allocation.job} of {self.link.stage} has started. Cancelling it only starts the next; "
            f"to end the chain: campaign stop --dir {self.state.run.path}"
        )
        try:
            departure = self._work()
        except Superseded as error:
            log.info(f"Leaving: {error}.")
            return 0
        except Exception as error:
            if is_full(error):
                self._wait_for_room()
            traceback.print_exc()
            departure = JobExit("unfinished", f"The job itself failed: {type(error).__name__}: {error}.")
        if departure.kind != "superseded":
            self._depart(departure)
            self._hand_on()
        return int(departure.kind in ("failed", "unfinished"))

    def _wait_for_room(self) -> None:
        wait_for_disk_space(self.link.folder, log.info, self.signalled)

    def _excuse(self) -> JobExit | None:
        self.state.refresh()
        standing = self.state.standing(self.link.stage)
        if standing.state != "ready":
            return JobExit(
                "done" if standing.state == "done" else "stopped", standing.reason or "The stage is done."
            )
        if is_outdated(self.state, self.link):
            return JobExit("updated", "The stage was updated, and needs another job.")
        return None

    def _work(self) -> JobExit:
        state, link = self.state, self.link
        if excuse := self._excuse():
            return excuse
        taken = take_lease(state, link, self.signalled)
        if taken is None:
            return JobExit("yielded", "An earlier job of this stage is still running.")
        lease, was_released = taken
        if excuse := self._excuse():  # the last holder may have finished just before it lost the lease
            lease.release()
            return excuse
        tender = ReconcileThread(state, link, log.info)
        tender.tend_now()
        if excuse := self._excuse():
            if was_released:
                lease.release()
            return excuse
        declared = state.declared[link.stage]
        post = Post(
            state=state,
            declared=declared,
            link=link.number,
            job=self.allocation.job,
            deadline=min(self.allocation.deadline or float("inf"), self.began + declared.stage.walltime),
            lease=lease,
            log=self.log,
            signalled=self.signalled,
            tend_chain=tender.tend_soon,
            scheduler_answers=self._scheduler_answers,
            is_outdated=lambda: is_outdated(state, link),
        )
        rescue = (
            sys.executable,
            "-P",
            "-m",
            "campaign.chain.rescue",
            str(state.run.path),
            link.stage,
            str(link.number),
        )
        machine = Machine.of(self.allocation.hosts, declared.stage.site)
        agents = AgentPool(machine, link.folder, declared.stage.watchdog.node, rescue)
        loop = RetryLoop(post, agents)
        with contextlib.closing(agents), tender:
            departure = loop.run(fence_first=not was_released)
            self.lost_nodes = bool(loop.pool.lost or agents.silent(machine.hosts, 3 * agents.beat))
        if loop.clean and (was_released or loop.has_launched):
            post.lease.release()
        return departure

    def _scheduler_answers(self) -> bool:
        return self.scheduler.status([self.allocation.job])[self.allocation.job].state != "unknown"

    def _depart(self, departure: JobExit) -> None:
        log.info(f"Leaving. {departure.reason}")
        self.state.record(
            "job-left", self.declared, link=self.link.number, kind=departure.kind, reason=departure.reason
        )

    def _hand_on(self) -> None:
        """Start what has become ready, and withdraw what is not needed any more."""
        give_up, pause = time.monotonic() + LAST_TRIES_SECONDS, 2.0
        while (report := reconcile(self.state, own=self.link)).unanswered and time.monotonic() < give_up:
            if self._has_successor():
                break  # which will do all this
            time.sleep(pause := min(2 * pause, 30))
        for link in report.submitted:
            log.info(f"Queued job {link.job} for {link.stage}.")
        for stage, error in report.errors.items():
            log.info(f"Could not queue a job for {stage}: {error} `campaign run --repair` will.")
        if self.lost_nodes:
            release_successor(self.state, self.link)

    def _has_successor(self) -> bool:
        return any(
            link.job and not link.fate for link in self.state.links(self.link.stage)[self.link.number :]
        )


def main(run_dir: str, stage: str, number: str) -> int:
    for name in list(os.environ):  # a campaign may have been started from another's stage
        if name.startswith(("CAMPAIGN_INPUT_", "CAMPAIGN_OUTPUT_")):
            del os.environ[name]
    try:
        job = Job(RunDir(Path(run_dir)), stage, int(number))
        for warning in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(warning, lambda *_: job.signalled.set())
        with logging_to(job.log):
            return job.live()
    except (CampaignError, SchedulerError) as error:
        print(f"campaign: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
