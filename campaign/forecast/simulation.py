"""One stage's chain of jobs, in simulated time. Every decision is the real policy's."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.forecast.assumptions import BARRIER_SECONDS, OWN_INTERVAL, Assumptions
from campaign.forecast.detection import DetectionDelay
from campaign.forecast.failures import Failure, FailureSource
from campaign.forecast.hosts import SimulatedHosts
from campaign.forecast.replay import TraceReplay
from campaign.forecast.trainer import AttemptBounds, TimeSpent, train
from campaign.journal.history import AttemptRecord
from campaign.journal.progress_rule import ENOUGH_SECONDS, ENOUGH_STEPS
from campaign.node.trainer.update_barrier import MOST_COST
from campaign.policy import recovery
from campaign.policy.failure_save import time_allowed
from campaign.policy.grace import grace_seconds
from campaign.policy.interval import SAVES_A_JOB, FailureRate, interval_for, mirror_period
from campaign.policy.recovery import Decision, Situation
from campaign.policy.retry_limits import NoProgressJob, retry_limit_reached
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

    def interval(self, mtbf: float) -> float:
        """Seconds between the trainer's periodic saves, at this MTBF."""
        stage, given = self.stage, self.given
        if given.trainer.interval != "own":
            return interval_for(stage, mtbf, given.save, given.trainer.can, given.covered)
        return self.known_interval or min(OWN_INTERVAL, stage.walltime / SAVES_A_JOB)

    @property
    def mirror_period(self) -> float:
        return mirror_period(self.stage, self.given.save)

    @property
    def upkeep(self) -> float:
        """The share of training time that goes to being ready for a failure."""
        given = self.given
        if given.trainer.on_failure == "mirror":
            return given.save / (self.mirror_period + given.save)
        return min(BARRIER_SECONDS / given.step, MOST_COST) if given.trainer.on_failure else 0

    @property
    def known_interval(self) -> float | None:
        every = self.stage.checkpoints.every
        return self.given.own_interval or (None if every == "auto" else every)


@dataclass
class Totals:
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


def simulate(scenario: Scenario, seed: int, attempts: int, runs: int) -> Totals:
    """Run the stage from its start `runs` times, but for about `attempts` attempts at most."""
    totals = Totals()
    for run in range(runs):
        if run and totals.attempts * (run + 1) / run > attempts:
            break
        _SimulatedChain(scenario, totals, f"{seed} {run}", attempts + (totals.attempts if run else 0)).run()
    return totals


def has_partners(lost: Sequence[str], active: Sequence[str]) -> bool:
    """Whether two of the hosts held each other's state, as those do that are half the job apart."""
    places = {active.index(host) for host in lost} if len(lost) > 1 else set()
    return any((place + len(active) // 2) % len(active) in places for place in places)


class _SimulatedChain:
    """One run of a stage: it queues jobs, runs attempts, applies the policy and adds to `totals`."""

    def __init__(self, scenario: Scenario, totals: Totals, seed: str, most_attempts: int) -> None:
        self.scenario, self.totals, self.most_attempts = scenario, totals, most_attempts
        self.stage, self.given = stage, given = scenario.stage, scenario.given
        self.hosts = SimulatedHosts(stage, given.lemon_share, seed)
        self.source = (
            TraceReplay(given, given.trace, stage.walltime, seed)
            if given.trace
            else FailureSource(given, stage.nodes, seed)
        )
        self.detection = DetectionDelay(stage, given)
        self.rate = FailureRate(stage.site.node_mtbf)
        self.queue = random.Random(f"{seed} queue")
        self.chance = random.Random(f"{seed} trainer")
        self.history: list[AttemptRecord] = []
        self.without_progress: list[NoProgressJob] = []
        self.saved = 0.0  # of the work
        self.mirrored = 0.0  # more of it, in the nodes' memory alone; counted as lost until it is saved
        self.deadline = 0.0  # on the clock of allocated time

    @property
    def goes_on(self) -> bool:
        return self.saved < self.scenario.work and self.totals.attempts < self.most_attempts

    def run(self) -> None:
        totals = self.totals
        while self.goes_on:
            totals.waiting += self.given.queue_wait * self.queue.expovariate(1)
            before = self.saved
            decision = self._job()
            if self.saved > before:
                self.without_progress.clear()
            else:
                self.without_progress.append(
                    NoProgressJob(self.history[-1].cause == Cause.WALLTIME, decision.reason)
                )
            reason = retry_limit_reached(self.without_progress, self.stage)
            if decision.action == "stop":
                reason = decision.reason
            if reason:
                totals.stops, totals.stop_reason = totals.stops + 1, reason
                totals.waiting += self.given.attention
                self.history.clear()
                self.without_progress.clear()
        totals.runs += self.saved / self.scenario.work
        totals.excluded += self.hosts.exclusions

    def _job(self) -> Decision:
        """Returns the decision with which the job leaves."""
        self.totals.jobs += 1
        self.hosts.allocate()
        self.mirrored = 0
        self.deadline = self.totals.allocated + self.stage.walltime
        head, delay = self.hosts.pool.hosts[0], self.given.job_start
        while True:
            self.totals.restarting += min(delay, self._until_asked())
            decision = self._attempt(head)
            if decision.action not in ("relaunch", "swap") or not self.goes_on:
                return decision
            delay = decision.delay

    def _until_asked(self) -> float:
        return max(0, self.deadline - grace_seconds(self.stage) - self.totals.allocated)

    def _advice(self, running: float) -> float:
        oracle = self.scenario.oracle
        mtbf = oracle(self.source.clock + running) if oracle else self.rate.mtbf(self.stage.nodes, running)
        interval = self.scenario.interval(mtbf)
        if self.given.trainer.interval == "own" and not self.scenario.known_interval:
            return interval * self.chance.uniform(0.5, 1.5)  # or every job would end at one place in it
        return interval

    def _attempt(self, head: str) -> Decision:
        totals, pool = self.totals, self.hosts.pool
        totals.attempts += 1
        started, resumed = totals.allocated, self.saved + self.mirrored
        failure = self.source.peek(pool.active, self.hosts.active_lemons)
        speed = len(pool.active) / self.stage.nodes
        left = (self.scenario.work - resumed) / speed / (1 - self.scenario.upkeep)
        bounds = AttemptBounds(left, self._until_asked(), self.deadline - totals.allocated, failure.after)
        spent = train(bounds, self.given, self._advice)
        self.source.advance(failure.after if spent.ending == "failure" else spent.seconds)
        self._account(spent, speed)
        if spent.ending == "done":
            self.saved = self.scenario.work
            return Decision("finish", "every output is in place")
        diagnosis = self._detect(failure, spent) if spent.ending == "failure" else _WALLTIME
        unsaved = spent.unsaved * speed * (1 - self.scenario.upkeep)
        step = int((self.saved + self.mirrored + unsaved) / self.given.step)
        head_is_lost = failure.kind.symptom == "silence" and head in diagnosis.blame
        saved = self.saved
        if self.given.trainer.on_failure and diagnosis is not _WALLTIME and not head_is_lost:
            self._recover(failure, unsaved)
        gained = self.saved + self.mirrored - resumed
        got_far = gained >= ENOUGH_STEPS * self.given.step or (gained > 0 and spent.seconds >= ENOUGH_SECONDS)
        attempt = AttemptRecord(
            number=totals.attempts,
            generation=0,
            revision=0,
            slot=totals.jobs,
            job=str(totals.jobs),
            hosts=pool.active,
            last_command=0,
            started=started,
            ended=totals.allocated,
            progressed=spent.kept > 0 or got_far,
            failure_save_step=step if self.saved > saved else None,
            step=step if spent.kept or spent.unsaved else None,
            scope=diagnosis.scope,
            cause=diagnosis.cause,
            blame=diagnosis.blame,
            counts=diagnosis.cause != Cause.WALLTIME,
        )
        decision = self._conclude(attempt, diagnosis)
        if head_is_lost and decision.action != "stop":
            return Decision("handover", "the head node stopped answering")
        return decision

    def _account(self, spent: TimeSpent, speed: float) -> None:
        totals, upkeep, training = self.totals, self.scenario.upkeep, spent.kept + spent.unsaved
        totals.restarting += spent.starting
        totals.saving += spent.saving + training * upkeep
        totals.repeating += training * (1 - upkeep)
        if spent.kept:
            self._keep(self.mirrored + spent.kept * speed * (1 - upkeep))  # fewer nodes leave work to make up

    def _keep(self, work: float) -> None:
        """A checkpoint on disk now holds this much more. Training counts as lost until then."""
        self.saved, self.mirrored = self.saved + work, 0
        self.totals.kept += work
        self.totals.repeating = max(0, self.totals.repeating - work)

    def _recover(self, failure: Failure, unsaved: float) -> None:
        """Keep what a failure save or a mirror would."""
        given, totals = self.given, self.totals
        works = self.chance.random() < given.covered and not has_partners(
            failure.hosts, self.hosts.pool.active
        )
        if given.trainer.on_failure == "mirror":
            self.mirrored = self.mirrored + unsaved - unsaved % self.scenario.mirror_period if works else 0
        elif unsaved >= given.step:
            allowed = time_allowed(unsaved, max(0, self.deadline - totals.allocated), is_being_killed=False)
            totals.saving += min(given.failure_save_seconds, allowed)
            if works and given.failure_save_seconds <= allowed:
                self._keep(unsaved - unsaved % given.step)

    def _detect(self, failure: Failure, spent: TimeSpent) -> Diagnosis:
        kind, totals = failure.kind, self.totals
        delay = self.detection.delay(kind.symptom, failure.after, spent.in_save)
        left = self.deadline - totals.allocated
        totals.failures += 1
        totals.detecting += max(0, min(delay, left))
        if delay > left:
            return _WALLTIME
        blame = () if kind.cause == Cause.UNEXPLAINED else failure.hosts
        return Diagnosis(kind.scope, kind.cause, kind.name, blame)

    def _conclude(self, attempt: AttemptRecord, diagnosis: Diagnosis) -> Decision:
        stage, hosts, seconds = self.stage, self.hosts, self.totals.allocated - attempt.started
        self.history.append(attempt)
        if attempt.progressed:
            del self.history[:-REMEMBERED]
        self.rate.observe(attempt, seconds)
        hosts.age_strikes(seconds, diagnosis.blame)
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
