"""Leads an attempt's surviving ranks through a save on failure. Their side is in `node/trainer`."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from campaign.base import clock
from campaign.base.diagnosis import Cause, Diagnosis
from campaign.base.disk import write_record
from campaign.base.storage import optional
from campaign.logs.reader import LogReader
from campaign.node.trainer.protocol import FailedReport, FailureOrder, HeldReport, TrainerReport
from campaign.policy.failure_save import (
    BEFORE_A_KILL_SECONDS,
    SavePlan,
    SaveTerms,
    Unready,
    find_disagreement,
    is_catching_up,
    plan_save,
    target_turn,
)
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec, FailureSave, JobHooks
from campaign.supervisor.watch import TrainingProgress

TICK = 0.02
LATE_SECONDS = 0.3  # without a new answer, after which a save that is possible begins
SILENT_SECONDS = 10  # without a new answer, after which one that is not is given up
UNHEARD_SECONDS = 3  # the same, if none has answered at all
ALIKE_SECONDS = 1  # for all ranks to raise alike, as a script that stops early does
ROUNDS = 2  # of writing; the second leaves out the ranks that failed in the first
_MOST_READ = 200  # ranks whose errors are read

log = logging.getLogger(__name__)


class _NotSaved(Exception):
    """Why the last checkpoint is used after all."""


class _RankFailed(_NotSaved):
    """Another round may do without that rank."""


class FailureSaveLeader:
    """`take_report` runs on the heartbeat server's thread, and all else on the main one.

    `exited` gives the ranks that are known to have ended, and `from_log` the log's diagnosis so far.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        attempt_id: str,
        agents: AgentPool,
        job: JobHooks,
        progress: TrainingProgress,
        exited: Callable[[], Collection[int]],
        from_log: Callable[[], Diagnosis],
    ) -> None:
        self.result: FailureSave | None = None
        self._spec, self._attempt_id, self._agents, self._job = spec, attempt_id, agents, job
        self._progress, self._exited, self._from_log = progress, exited, from_log
        self._failed: list[FailedReport] = []
        self._released = 0  # of those
        self._diagnoses: list[tuple[str, Diagnosis]] = []
        self._held: dict[int, HeldReport] = {}
        self._heard_at = 0.0
        self._answers: dict[tuple[int, int], list[str]] = {}  # by order and rank
        self._errors: dict[int, str] = {}  # by rank
        self._ids = itertools.count(1)
        self._end_by = 0.0

    def take_report(self, report: TrainerReport) -> None:
        if report["kind"] == "failed":
            self._failed.append(report)
            self._agents.news.set()
        elif report["kind"] == "held":
            self._held[int(report["rank"])], self._heard_at = report, clock.monotonic()
        elif report["kind"] == "order-done":
            self._answers[report["id"], report["rank"]] = report["answer"]
        elif report["kind"] == "order-failed":
            self._errors[int(report["rank"])] = str(report["why"])

    @property
    def is_awaited(self) -> bool:
        """Whether a rank that has failed waits to be released."""
        return len(self._failed) > self._released

    @property
    def has_saved(self) -> bool:
        return self.result is not None and self.result.step is not None

    def run(self) -> bool:
        """Save, once, if the trainer can, and release the ranks. Returns whether a save was tried."""
        tries = self.result is None and "save-on-failure" in self._progress.trainer.can
        if tries:
            self.result = self._try()
        if tries or self.is_awaited:
            self._released = len(self._failed)
            self._tell_all({"do": "release"})
        return tries

    def _try(self) -> FailureSave:
        began = clock.monotonic()
        try:
            step = self._save()
        except (_NotSaved, OSError) as error:
            log.info("The current step is not saved, as %s. The last checkpoint stands.", error)
            return FailureSave(None, clock.monotonic() - began)
        return FailureSave(step, clock.monotonic() - began)

    def _save(self) -> int:
        began, terms = clock.monotonic(), self._terms()
        self._end_by, self._heard_at = began + terms.seconds, began
        self._tell_all({"do": "hold", "seconds": terms.seconds + SILENT_SECONDS})
        for rounds_left in reversed(range(ROUNDS)):
            plan = self._await_plan(terms)
            if plan.step <= terms.newest_checkpoint:
                log.info("Step %d is the current one, and has a checkpoint already.", plan.step)
                break
            try:
                self._write(plan)
            except _RankFailed:
                if not rounds_left:
                    raise
            else:
                seconds, ranks = clock.monotonic() - began, len(plan.shares)
                log.info("Saved step %d from %d surviving ranks, in %.1f s.", plan.step, ranks, seconds)
                break
        return plan.step

    def _terms(self) -> SaveTerms:
        """Asked again while it waits, since a divergence or a successor may show late."""
        terms = self._job.failure_save_terms(self._progress)
        if isinstance(terms, str):
            raise _NotSaved(terms)
        return terms

    def _wait(self, for_what: str) -> None:
        terms = self._terms()
        if terms.seconds <= BEFORE_A_KILL_SECONDS:
            self._end_by = min(self._end_by, clock.monotonic() + terms.seconds)
        if clock.monotonic() > self._end_by:
            raise _NotSaved(f"its time ran out while it waited for {for_what}")
        clock.sleep(TICK * (1 + len(self._spec.hosts) // 100))

    def _bad_hosts(self) -> set[str]:
        """Those that the log or a rank's error shows to be faulty. A divergence ends the save."""
        logged, errors = self._from_log(), self._read_errors()
        if any(each.cause == Cause.DIVERGED for each in (logged, *(found for _, found in errors))):
            raise _NotSaved("training has diverged")
        bad = {host for host, found in errors if found.scope == "hardware"}
        return bad.union(logged.blame if logged.cause == Cause.BAD_HOST else ())

    def _has_machine_error(self) -> bool:
        return any(found.scope in ("hardware", "fabric") for _, found in self._read_errors())

    def _read_errors(self) -> list[tuple[str, Diagnosis]]:
        """Of the ranks that have failed, each with its host."""
        for failed in self._failed[len(self._diagnoses) : _MOST_READ]:
            reader = LogReader(signatures=self._spec.stage.signatures)
            reader.feed(f"{failed['error']}\n".encode(errors="replace"))
            self._diagnoses.append((failed["host"], reader.diagnose(1)))
        return self._diagnoses

    def _gone(self) -> set[int]:
        silent = set(self._agents.silent(self._spec.hosts))
        on_silent_hosts = (rank for rank, each in self._held.copy().items() if each["host"] in silent)
        return {*self._exited(), *on_silent_hosts, *self._errors.copy()}

    def _await_plan(self, terms: SaveTerms) -> SavePlan:
        """Lets the ranks at the barrier catch up, and waits for those that are likely to answer."""
        passed, unused = 0, {*terms.suspects, *self._bad_hosts()}
        while True:
            quiet = clock.monotonic() - self._heard_at
            held, gone = self._held.copy(), self._gone()
            usable = {rank: each for rank, each in held.items() if rank not in gone}
            usable = {rank: each for rank, each in usable.items() if each["host"] not in unused}
            turn = target_turn(usable.values())
            is_behind = any(is_catching_up(each, turn) for each in usable.values())
            if is_behind and passed != turn:
                passed = turn
                self._tell_all({"do": "pass", "turn": turn})
            size = max((each["size"] for each in held.values()), default=None)
            all_known = size is not None and len(gone.union(held)) >= size
            plan = plan_save(usable)
            if all_known and not gone and self._failed and not self._has_machine_error():
                if len({each["rank"] for each in self._failed}) == size:
                    raise _NotSaved("every rank has raised an error of the program's own")
                if quiet < ALIKE_SECONDS:
                    plan = Unready("other ranks may raise too", may_change=True)
            if isinstance(plan, Unready):
                is_final = all_known and not plan.may_change and quiet > LATE_SECONDS
                if is_final or quiet > (SILENT_SECONDS if held else UNHEARD_SECONDS):
                    raise _NotSaved(plan.reason)
            elif (all_known and not is_behind) or quiet > LATE_SECONDS:
                return plan
            self._wait("the ranks to hold still")

    def _write(self, plan: SavePlan) -> None:
        (folder,) = self._order({plan.leader: {"do": "begin"}})[plan.leader]
        common: FailureOrder = {"do": "write", "folder": folder, "turn": plan.turn}
        written = self._order(
            {
                rank: {**common, "share": share.number, "of": share.of, "for_partner": share.for_partner}
                for rank, share in plan.shares.items()
            }
        )
        if differ := find_disagreement(self._held, {rank: each[0] for rank, each in written.items()}):
            raise _NotSaved(differ)
        if bad := self._bad_hosts().intersection(self._held[rank]["host"] for rank in written):
            raise _RankFailed(f"{min(bad)} has a fault")
        self._terms()
        listings = self._spec.folder / "failure-save.json"
        write_record(listings, {"listings": {str(rank): each[1] for rank, each in written.items()}})
        self._job.expect_failure_save(plan.step)
        try:
            self._order({plan.leader: {"do": "commit", "folder": folder, "listings": str(listings)}})
        except _RankFailed as error:  # such as a failed probe, which other ranks would fail too
            raise _NotSaved(str(error)) from None
        finally:
            with optional(f"remove {listings}"):
                listings.unlink()

    def _order(self, orders: Mapping[int, FailureOrder]) -> dict[int, list[str]]:
        """Returns every rank's answer."""
        number = next(self._ids)
        by_host: dict[str, dict[str, FailureOrder]] = defaultdict(dict)
        for rank, order in orders.items():
            by_host[self._held[rank]["host"]][str(rank)] = {**order, "id": number}
        for host, some in by_host.items():
            # A script that starts its own ranks gives them all its own host's name.
            hosts = [host] if len(by_host) > 1 else self._spec.hosts
            self._agents.tell(hosts, {"do": "orders", "mark": self._attempt_id, "orders": some})
        while awaited := {rank for rank in orders if (number, rank) not in self._answers}:
            for rank in sorted(awaited & self._gone())[:1]:
                raise _RankFailed(
                    f"rank {rank} could not do its part: {self._errors.get(rank, 'it is gone')}"
                )
            self._wait(f"rank {min(awaited)} to write")
        return {rank: self._answers.pop((number, rank)) for rank in orders}

    def _tell_all(self, order: FailureOrder) -> None:
        orders = {"all": order}
        self._agents.tell(self._spec.hosts, {"do": "orders", "mark": self._attempt_id, "orders": orders})
