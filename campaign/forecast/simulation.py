"""One stage's chain of jobs, in simulated time. Every decision is the real policy's."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.forecast.assumptions import Assumptions
from campaign.forecast.detection import Detection
from campaign.forecast.failures import Failure, FailureSource
from campaign.forecast.hosts import SimulatedHosts
from campaign.forecast.trainer import Bounds, Stint, train
from campaign.journal.history import AttemptRecord
from campaign.policy import recovery
from campaign.policy.budget import NoProgressJob, retry_budget_exceeded
from campaign.policy.grace import grace_seconds
from campaign.policy.interval import FailureRate, interval_for
from campaign.policy.recovery import Decision, Situation
from campaign.spec.stage import Stage

REMEMBERED = 32  # attempts up to the last progress; the policy needs only the latest few

_WALLTIME = Diagnosis("scheduler", Cause.WALLTIME, "The job is reaching its walltime.")


@dataclass(frozen=True)
class Scenario:
    """`decide` and `oracle` put another policy in the place of ours, for comparison."""

    stage: Stage
    work: float  # seconds of training, if nothing went wrong
    given: Assumptions
    decide: Callable[[Diagnosis, Situation], Decision] = recovery.decide
    oracle: Callable[[float], float] | None = None  # the MTBF after so much running time


@dataclass
class Tally:
    """Seconds and counts, over all runs."""

    kept: float = 0
    saving: float = 0
    repeating: float = 0  # training that a failure threw away
    detecting: float = 0
    restarting: float = 0
    waiting: float = 0  # outside any job: in the queue, or for a person
    runs: float = 0  # a run that was cut short counts for the part that it did
    jobs: int = 0
    attempts: int = 0
    failures: int = 0
    excluded: int = 0
    stops: int = 0
    stop_reason: str = ""

    @property
    def losses(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("saving", "repeating", "detecting", "restarting")}

    @property
    def allocated(self) -> float:
        return self.kept + self.saving + self.repeating + self.detecting + self.restarting

    @property
    def goodput(self) -> float:
        return self.kept / self.allocated if self.kept else 0


def simulate(scenario: Scenario, seed: int, attempts: int, runs: int) -> Tally:
    """Run the stage from its start `runs` times, but for about `attempts` attempts at most."""
    tally = Tally()
    for run in range(runs):
        if run and tally.attempts * (run + 1) / run > attempts:
            break
        _Chain(scenario, tally, f"{seed} {run}", attempts + (tally.attempts if run else 0)).run()
    return tally


class _Chain:
    def __init__(self, scenario: Scenario, tally: Tally, seed: str, most_attempts: int) -> None:
        self.scenario, self.tally, self.most_attempts = scenario, tally, most_attempts
        self.stage, self.given = stage, given = scenario.stage, scenario.given
        self.hosts = SimulatedHosts(stage, given.lemon_share, seed)
        self.source = FailureSource(given, stage.nodes, seed)
        self.detection = Detection(stage, given)
        self.rate = FailureRate(stage.site.node_mtbf)
        self.queue = random.Random(f"{seed} queue")
        self.history: list[AttemptRecord] = []
        self.without_progress: list[NoProgressJob] = []
        self.saved = 0.0  # of the work
        self.deadline = 0.0  # on the clock of allocated time

    @property
    def goes_on(self) -> bool:
        return self.saved < self.scenario.work and self.tally.attempts < self.most_attempts

    def run(self) -> None:
        tally = self.tally
        while self.goes_on:
            tally.waiting += self.given.queue_wait * self.queue.expovariate(1)
            before = self.saved
            decision = self._job()
            if self.saved > before:
                self.without_progress.clear()
            else:
                self.without_progress.append(
                    NoProgressJob(self.history[-1].cause == Cause.WALLTIME, decision.reason)
                )
            if (
                reason := decision.reason
                if decision.action == "stop"
                else retry_budget_exceeded(self.without_progress, self.stage)
            ):
                tally.stops, tally.stop_reason = tally.stops + 1, reason
                tally.waiting += self.given.attention
                self.history.clear()
                self.without_progress.clear()
        tally.runs += self.saved / self.scenario.work
        tally.excluded += self.hosts.exclusions

    def _job(self) -> Decision:
        """Returns the decision with which the job leaves."""
        self.tally.jobs += 1
        self.hosts.allocate()
        self.deadline = self.tally.allocated + self.stage.walltime
        head, delay = self.hosts.pool.hosts[0], self.given.job_start
        while True:
            self.tally.restarting += min(delay, self._until_asked())
            decision = self._attempt(head)
            if decision.action not in ("relaunch", "swap") or not self.goes_on:
                return decision
            delay = decision.delay

    def _until_asked(self) -> float:
        return max(0, self.deadline - grace_seconds(self.stage) - self.tally.allocated)

    def _advice(self, running: float) -> float:
        oracle = self.scenario.oracle
        mtbf = oracle(self.source.clock + running) if oracle else self.rate.mtbf(self.stage.nodes, running)
        return interval_for(self.stage, mtbf, self.given.save)

    def _attempt(self, head: str) -> Decision:
        tally, pool = self.tally, self.hosts.pool
        tally.attempts += 1
        started = tally.allocated
        failure = self.source.peek(pool.active, self.hosts.active_lemons)
        speed = len(pool.active) / self.stage.nodes
        left = (self.scenario.work - self.saved) / speed
        bounds = Bounds(left, self._until_asked(), self.deadline - tally.allocated, failure.after)
        stint = train(bounds, self.given, self._advice)
        self.source.advance(failure.after if stint.ending == "failure" else stint.seconds)
        self._account(stint, speed)
        if stint.ending == "done":
            self.saved = self.scenario.work
            return Decision("finish", "every output is in place")
        diagnosis = self._notice(failure) if stint.ending == "failure" else _WALLTIME
        step = int((self.saved + stint.unsaved * speed) / self.given.step)
        attempt = AttemptRecord(
            number=tally.attempts,
            generation=0,
            revision=0,
            slot=tally.jobs,
            job=str(tally.jobs),
            hosts=pool.active,
            last_command=0,
            started=started,
            ended=tally.allocated,
            progressed=stint.kept > 0,
            step=step if stint.kept or stint.unsaved else None,
            scope=diagnosis.scope,
            cause=diagnosis.cause,
            blame=diagnosis.blame,
            counts=diagnosis.cause != Cause.WALLTIME,
        )
        decision = self._conclude(attempt, diagnosis)
        if failure.kind.symptom == "silence" and head in diagnosis.blame and decision.action != "stop":
            return Decision("handover", "the head node stopped answering")
        return decision

    def _account(self, stint: Stint, speed: float) -> None:
        tally = self.tally
        self.saved += stint.kept * speed
        tally.kept += stint.kept * speed
        tally.repeating += stint.unsaved + stint.kept * (1 - speed)  # fewer nodes leave work to make up
        tally.saving += stint.saving
        tally.restarting += stint.starting

    def _notice(self, failure: Failure) -> Diagnosis:
        kind, tally = failure.kind, self.tally
        delay, left = self.detection.delay(kind.symptom, failure.after), self.deadline - tally.allocated
        tally.failures += 1
        tally.detecting += max(0, min(delay, left))
        if delay > left:
            return _WALLTIME
        blame = () if kind.cause == Cause.UNEXPLAINED else (failure.host,)
        return Diagnosis(kind.scope, kind.cause, kind.name, blame)

    def _conclude(self, attempt: AttemptRecord, diagnosis: Diagnosis) -> Decision:
        stage, hosts, seconds = self.stage, self.hosts, self.tally.allocated - attempt.started
        self.history.append(attempt)
        if attempt.progressed:
            del self.history[:-REMEMBERED]
        self.rate.observe(attempt, seconds)
        hosts.serve(seconds, diagnosis.blame)
        attempts = self.history
        situation = Situation(
            attempts, hosts.pool.spares, stage.min_nodes or stage.nodes, hosts.suspicion, stage.limits
        )
        decision = self.scenario.decide(diagnosis, situation)
        attempts[-1] = replace(attempt, action=decision.action)
        if implicated := recovery.implicated_by_recovery(attempts):
            hosts.strike(implicated, 1 / len(implicated))
        hosts.apply(decision)
        return decision
