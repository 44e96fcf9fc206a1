"""The kinds of event in the journal, and their stored form.

Stored names never change. Where Python uses a clearer one, `stored_as` gives the name on the disk.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, ValidationError

from campaign.base.disk import Record


def stored_as(name: str) -> Any:
    return Field(alias=name)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What every event says. The writer fills these fields in."""

    KIND: ClassVar[str]

    stage: str = ""  # the name of the stage that it is about
    generation: int = 0  # goes up each time that the stage starts again from step 0
    time: float = 0  # in seconds since the epoch
    last_command: Annotated[int, stored_as("order")] = 0  # the last operator command that the writer had seen
    slot: Annotated[int | None, stored_as("link")] = None  # the job's place in its stage's chain
    job: str | None = None  # the scheduler's id for it


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(Event):
    """The stage's command was launched."""

    KIND = "attempt-started"

    attempt: int  # its number, counted over all of the stage's jobs and generations
    revision: int  # the plan whose version of the stage it runs
    hosts: tuple[str, ...]  # that train
    spares: tuple[str, ...]  # hosts that stand by
    without_heartbeat: Annotated[int, stored_as("unheard")]  # nodes whose heartbeats did not get through
    resumed_from: int | None  # the step of the checkpoint that it is given


@dataclass(frozen=True, kw_only=True)
class AttemptEnded(Event):
    """How a launch of the command ended, and what was done about it."""

    KIND = "attempt-ended"

    attempt: int  # its number
    scope: str  # hardware, fabric, storage, software, dynamics, scheduler or none
    cause: str  # the kind of failure, such as `bad-host`, `walltime` or `diverged`
    blame: tuple[str, ...]  # the hosts at fault
    reason: str  # one sentence, for people
    evidence: tuple[str, ...]  # log lines, the deciding one first
    action: str  # finish, relaunch, swap, rollback, handover or stop
    decision: str  # why that action
    counts: bool  # whether it counts against the retry limits
    step: int | None  # the last one logged
    longest_gap: float  # seconds between two signs of progress
    timed_out_after: Annotated[float, stored_as("cut_pause")] = 0  # seconds, if a learned limit ended it
    total: int | None = None  # the last step of the whole run, if the trainer named it
    save_stall: float = 0  # seconds for which saves held up training, as the trainer reports it
    save_cost: float | None = None  # seconds for one save, reported or inferred
    trained_for: float = 0  # seconds from its first step to its last
    failure_save_step: int | None = None  # that the surviving ranks saved after its failure
    failure_save_seconds: float | None = None  # that such a save took, if one was tried
    last_seen: float | None = None  # set if its job died, and another process recorded the end


@dataclass(frozen=True, kw_only=True)
class TrainingBegan(Event):
    """What is known of an attempt's trainer. It is recorded again when more is."""

    KIND = "training-began"

    attempt: int
    trainer: str | None  # the adapter or library that reports from inside it
    can: tuple[str, ...]  # the capabilities of the trainer protocol
    first_step: int | None  # that it reported or logged
    imported: tuple[str, ...] = ()  # modules that a warm parent could preload for it
    mirror_step: int | None = None  # at which it has resumed from the mirror, and not from its checkpoint


@dataclass(frozen=True, kw_only=True)
class StageWarning(Event):
    """Something that a user should look into, while the stage runs on. A later one of a topic replaces it."""

    KIND = "warning"

    topic: str  # a fixed name for the kind of warning
    reason: str  # empty when it holds no more


@dataclass(frozen=True, kw_only=True)
class StepsAdvanced(Event):
    """A new highest step that counts as progress: the trainer resumes by itself, or runs under `launch`."""

    KIND = "progress"


@dataclass(frozen=True, kw_only=True)
class CheckpointCommitted(Event):
    """A checkpoint was verified, and the stage may resume from it."""

    KIND = "checkpoint"

    step: int
    path: str  # relative to the stage's checkpoint folder
    doubted: bool = False  # saved while the loss guard doubted the latest steps
    adopted: bool = False  # no attempt of this stage wrote it
    guessed: bool = False  # plain files, which only their names show to be a checkpoint
    repeated: bool = False  # it has the next free number, as the trainer had logged no new highest step
    on_failure: bool = False  # the surviving ranks saved it after a failure
    trained_for: float = 0  # seconds from its attempt's first step to the latest


@dataclass(frozen=True, kw_only=True)
class CheckpointsCleared(Event):
    """The loss guard no longer doubts these checkpoints."""

    KIND = "checkpoints-cleared"

    steps: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class CheckpointsUnrecognised(Event):
    """The trainer seems to save, and nothing that it has written is a whole checkpoint as we read it."""

    KIND = "checkpoints-unrecognised"

    reason: str
    path: str | None = None  # of one such save, in the stage's checkpoint folder
    stray: bool = False  # it is not even named like a checkpoint, so the trainer may yet write one that is


@dataclass(frozen=True, kw_only=True)
class CheckpointLost(Event):
    """A committed checkpoint was pruned, set aside, or deleted by somebody else."""

    KIND = "checkpoint-lost"

    step: int
    reason: str
    place: str | None = None  # where it was set aside
    pruned: bool = False
    mistaken: bool = False  # it was guessed, and has turned out to be no checkpoint; it stays where it is
    unproven: str | None = None  # its former path, if it is whole and was set aside only as it would not load


@dataclass(frozen=True, kw_only=True)
class CheckpointTorn(Event):
    """A save that was never committed has been set aside."""

    KIND = "checkpoint-torn"

    step: int
    reason: str  # why it is not whole
    place: str  # where it was set aside


@dataclass(frozen=True, kw_only=True)
class RollbackOrdered(Event):
    """The intent to roll back. `rolled-back` follows once the checkpoints have been moved."""

    KIND = "rollback"

    step: int  # at which the divergence was certain
    trusted: int  # the last step that the guard trusted
    to_step: int  # checkpoints after this step are set aside
    reason: str
    origin_step: int | None  # where a rank first saw a value that is not finite
    host: str | None  # of that rank, if it was on one host alone
    replay: bool  # whether the steps are run again deterministically, to tell a bad host from bad data
    skip: tuple[int, int] | None  # the first and last step whose batches are left out
    unconfirmed: bool = False  # `skip` is only offered, to a trainer that has not said that it skips
    by: str | None = None  # the user who ordered it, if it was not the guard


@dataclass(frozen=True, kw_only=True)
class RollbackCompleted(Event):
    """The checkpoints after a rollback's `to_step` have been set aside."""

    KIND = "rolled-back"

    count: int  # of the generation's rollbacks that this covers


@dataclass(frozen=True, kw_only=True)
class ReplayPassed(Event):
    """The fault did not come back when its steps were run again."""

    KIND = "replay-passed"

    host: str | None  # on which it had first appeared


@dataclass(frozen=True, kw_only=True)
class GuardNotice(Event):
    """Something that the loss guard saw and did not roll back."""

    KIND = "guard"

    step: int
    action: str  # the guard's verdict, such as `warn`
    reason: str


@dataclass(frozen=True, kw_only=True)
class HostIncident(Event):
    """Evidence against a host."""

    KIND = "host"

    host: str
    verdict: Literal["exclude", "strike", "slow"]  # only `exclude` keeps it out at once
    reason: str
    evidence: tuple[str, ...] = ()  # log lines
    weight: float = 0  # what it adds to the host's suspicion
    until: float | None = None  # when an exclusion lapses
    attempt: int | None = None  # in which it happened
    by: str | None = None  # the user who excluded it


@dataclass(frozen=True, kw_only=True)
class FaultInjected(Event):
    """A drill has caused one of its failures."""

    KIND = "drill"

    index: int  # into the stage's `drill`
    host: str  # that was hit


@dataclass(frozen=True, kw_only=True)
class JobLeft(Event):
    """A job is about to exit."""

    KIND = "job-left"

    kind: str  # why, such as `done`, `failed` or `stopped`; later releases may add others
    reason: str
    seconds: float | None = None  # that the job had, if the scheduler preempted it or changed its walltime


@dataclass(frozen=True, kw_only=True)
class StageFailure(Event):
    """The stage gets no more jobs until a person continues it."""

    KIND = "failed"

    reason: str


@dataclass(frozen=True, kw_only=True)
class BudgetSpent(Event):
    """What is left of a budget cannot cover another job of the stage."""

    KIND = "budget-spent"

    reason: str
    revision: int  # of the newest plan; a later one that changes the stage or a budget lifts this


@dataclass(frozen=True, kw_only=True)
class StageDone(Event):
    """The stage has finished, and its outputs are committed."""

    KIND = "done"

    outputs: dict[str, str]  # the path of each, by its name
    warning: str | None = None  # what a user should know of this end


KINDS: dict[str, type[Event]] = {kind.KIND: kind for kind in Event.__subclasses__()}

_ALWAYS_STORED = frozenset({"stage", "generation", "time", "order"})
_FORMAT_1_PRUNE_REASON = "it was pruned"  # the first release marked a pruned checkpoint by this alone


class UnreadableEvent(ValueError):
    """A stored event is damaged, or of a kind that this release does not know."""


@functools.cache
def _adapter(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(KINDS[kind])


def encode(event: Event) -> Record:
    """The stored form. An optional field that is not set is left out."""
    unset = {
        field.name
        for field in dataclasses.fields(event)
        if field.default is None and getattr(event, field.name) is None
    }
    return {"event": event.KIND, **_adapter(event.KIND).dump_python(event, by_alias=True, exclude=unset)}


def decode(record: Record) -> Event:
    """Check a stored event's fields and types. Fields that this release does not know are passed over."""
    name = record["event"]
    kind = KINDS.get(name) if isinstance(name, str) else None
    if kind is None:
        raise UnreadableEvent(f"the kind {str(name)[:40]!r} is unknown")
    if not record.keys() >= _ALWAYS_STORED:
        raise UnreadableEvent(f"a `{name}` event has no {min(_ALWAYS_STORED - record.keys())}")
    if kind is CheckpointLost and record.get("reason") == _FORMAT_1_PRUNE_REASON:
        record["pruned"] = True
    try:
        event: Event = _adapter(name).validator.validate_python(record)
    except ValidationError as error:
        raise UnreadableEvent(f"a `{name}` event has no valid {error.errors()[0]['loc'][0]}") from None
    return event
