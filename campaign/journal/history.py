"""What has happened in a campaign: the immutable result of folding its journal (see `fold.py`)."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from campaign.journal.events import (
    BudgetSpent,
    CheckpointLost,
    GuardNotice,
    HostIncident,
    JobLeft,
    RollbackOrdered,
    StageDone,
    StageFailure,
)
from campaign.journal.stage_version import StageVersion


@dataclass(frozen=True)
class AttemptRecord:
    """One launch of a stage's command."""

    number: int
    generation: int
    revision: int  # of the plan that it ran
    slot: int  # its job's place in the chain
    job: str
    hosts: tuple[str, ...]
    last_command: int  # the last operator command before it started
    started: float
    spares: tuple[str, ...] = ()
    without_heartbeat: int = 0  # nodes whose heartbeats did not get through
    resumed_from: int | None = None
    from_mirror: bool = False  # that step is a snapshot's, and not a checkpoint's
    trainer: str | None = None  # the adapter or library that reported from inside it
    can: tuple[str, ...] = ()  # what that said that it can do
    first_step: int | None = None  # that it reported or logged
    imported: tuple[str, ...] = ()  # modules of its framework that a warm parent could preload
    progressed: bool = False  # it committed a checkpoint past all earlier ones; see `progress_rule.py`
    ended: float | None = None
    cut_off: bool = False  # its job died under it, so `ended` is only when it was last seen
    scope: str = "none"  # this and the next four are its `Diagnosis`
    cause: str = "none"
    blame: tuple[str, ...] = ()
    reason: str = ""
    evidence: tuple[str, ...] = ()
    action: str | None = None
    decision: str = ""  # why that action
    step: int | None = None  # the last one logged
    total: int | None = None  # the last step of the whole run, if the log named it
    longest_gap: float = 0  # between two signs of progress
    timed_out_after: float = 0  # the pause at which the learned limit ended it, with no rank plainly stuck
    save_stall: float = 0  # in all, as the trainer reports it
    save_cost: float | None = None  # of one save, reported or inferred
    trained_for: float = 0  # seconds from its first step to its last
    failure_save_seconds: float | None = None  # that a save on failure took, if one was tried
    failure_save_step: int | None = None  # that it saved, if it did
    drilled: bool = False  # a drill injected a fault into it
    counts: bool = False  # against the retry limits


class LossOfCheckpoint(NamedTuple):
    reason: str
    pruned: bool


class Rollback(NamedTuple):
    event: RollbackOrdered
    steps: tuple[int, ...]  # whose checkpoints it set aside
    attempt: int  # the number of the attempt that it ended or followed


@dataclass(frozen=True)
class Generation:
    """One run of a stage from step 0. A stage that is rerun gets a new generation."""

    checkpoints: Mapping[int, str] = field(default_factory=dict)  # committed: step to path in their folder
    committed_at: Mapping[int, float] = field(default_factory=dict)
    adopted: Set[int] = frozenset()  # committed, but written by no attempt of this generation
    doubted: Set[int] = frozenset()  # not to be branched from until the guard clears them
    lost: Mapping[int, LossOfCheckpoint] = field(default_factory=dict)  # set aside or deleted
    set_aside: tuple[CheckpointLost, ...] = ()
    guessed: Set[int] = frozenset()  # committed, but shown to be checkpoints only by their file names
    saved_on_failure: Set[int] = frozenset()  # of all that were ever committed
    has_layout: bool = False  # it has committed one that was not guessed
    unrecognised: str | None = None  # why nothing that the trainer has saved is a whole checkpoint
    unrecognised_path: str | None = None  # one such save
    only_strays: bool = False  # none of those saves is named like a checkpoint
    highest: int | None = None  # the highest step committed, and not rolled back
    progress_slot: int = 0  # of the last job that made progress
    rollbacks: tuple[Rollback, ...] = ()
    pending_rollback: int | None = None  # checkpoints after this step still have to be moved
    open_replay: Rollback | None = None  # the rollback whose steps are being replayed
    warning: GuardNotice | None = None  # the guard's latest
    warnings: Mapping[str, str] = field(default_factory=dict)  # the latest of each topic; empty if it passed
    failure: StageFailure | None = None
    budget_spent: BudgetSpent | None = None
    done: StageDone | None = None
    drilled: Mapping[int, str] = field(default_factory=dict)  # index of the fault to the host that took it

    @property
    def suspect_hosts(self) -> set[str]:
        """Those on which a value has gone bad by itself, unless the data was then found to be the cause."""
        events = [old.event for old in self.rollbacks]
        cleared = {event.step for event in events if event.skip}
        return {event.host for event in events if event.host and event.step not in cleared}

    @property
    def skipped_steps(self) -> set[int]:
        """Those that its rollbacks have left out, or have offered to leave out."""
        spans = (old.event.skip for old in self.rollbacks if old.event.skip)
        return {step for first, last in spans for step in range(first, last + 1)}


@dataclass(frozen=True)
class StageHistory:
    attempts: tuple[AttemptRecord, ...] = ()  # of all its generations
    generations: Mapping[int, Generation] = field(default_factory=dict)
    job_exits: Mapping[int, JobLeft] = field(default_factory=dict)  # by slot


_NO_STAGE, _NO_GENERATION = StageHistory(), Generation()


@dataclass(frozen=True)
class History:
    stages: Mapping[str, StageHistory] = field(default_factory=dict)
    host_incidents: Mapping[str, tuple[HostIncident, ...]] = field(default_factory=dict)
    unreadable: int = 0  # events that were passed over
    first_unreadable: str | None = None  # what was wrong with the first of them

    def stage(self, name: str) -> StageHistory:
        return self.stages.get(name, _NO_STAGE)

    def generation(self, version: StageVersion) -> Generation:
        return self.stage(version.stage.name).generations.get(version.generation, _NO_GENERATION)

    def attempts(self, version: StageVersion) -> list[AttemptRecord]:
        """Those of the version's generation, oldest first."""
        attempts = self.stage(version.stage.name).attempts
        return [attempt for attempt in attempts if attempt.generation == version.generation]
