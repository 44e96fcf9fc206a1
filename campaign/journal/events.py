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

    stage: str = ""
    generation: int = 0
    time: float = 0
    last_command: Annotated[int, stored_as("order")] = 0  # the last operator command that the writer had seen
    slot: Annotated[int | None, stored_as("link")] = None  # the job's place in its stage's chain
    job: str | None = None  # the scheduler's id for it


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(Event):
    KIND = "attempt-started"

    attempt: int
    revision: int
    hosts: tuple[str, ...]
    spares: tuple[str, ...]
    without_heartbeat: Annotated[int, stored_as("unheard")]  # how many nodes
    resumed_from: int | None


@dataclass(frozen=True, kw_only=True)
class AttemptEnded(Event):
    """`AttemptRecord` explains the fields."""

    KIND = "attempt-ended"

    attempt: int
    scope: str
    cause: str
    blame: tuple[str, ...]
    reason: str
    evidence: tuple[str, ...]
    action: str
    decision: str
    counts: bool
    step: int | None
    longest_gap: float
    timed_out_after: Annotated[float, stored_as("cut_pause")] = 0
    total: int | None = None
    save_stall: float = 0
    save_cost: float | None = None
    last_seen: float | None = None  # set if its job died, and another process recorded the end


@dataclass(frozen=True, kw_only=True)
class TrainingBegan(Event):
    """What is known of an attempt's trainer. It is recorded again when more is."""

    KIND = "training-began"

    attempt: int
    trainer: str | None  # the adapter or library that reports from inside it
    can: tuple[str, ...]  # the capabilities of the trainer protocol
    first_step: int | None
    imported: tuple[str, ...] = ()  # modules that a warm parent could preload for it


@dataclass(frozen=True, kw_only=True)
class StageWarning(Event):
    """Something that a user should look into, while the stage runs on. A later one of a topic replaces it."""

    KIND = "warning"

    topic: str
    reason: str  # empty when it holds no more


@dataclass(frozen=True, kw_only=True)
class StepsAdvanced(Event):
    """A new highest step that counts as progress: the trainer resumes by itself, or runs under `launch`."""

    KIND = "progress"


@dataclass(frozen=True, kw_only=True)
class CheckpointCommitted(Event):
    KIND = "checkpoint"

    step: int
    path: str  # relative to the stage's checkpoint folder
    doubted: bool = False  # saved while the loss guard doubted the latest steps
    adopted: bool = False  # no attempt of this stage wrote it
    guessed: bool = False  # plain files, which only their names show to be a checkpoint
    repeated: bool = False  # it has the next free number, as the trainer had logged no new highest step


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
    reason: str
    place: str


@dataclass(frozen=True, kw_only=True)
class RollbackOrdered(Event):
    """The intent to roll back. `RollbackCompleted` follows once the checkpoints have been moved."""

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
    action: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class HostIncident(Event):
    """Evidence against a host."""

    KIND = "host"

    host: str
    verdict: Literal["exclude", "strike", "slow"]
    reason: str
    evidence: tuple[str, ...] = ()
    weight: float = 0  # what it adds to the host's suspicion
    until: float | None = None  # when an exclusion lapses
    attempt: int | None = None
    by: str | None = None  # the user who excluded it


@dataclass(frozen=True, kw_only=True)
class FaultInjected(Event):
    KIND = "drill"

    index: int  # into the stage's `drill`
    host: str


@dataclass(frozen=True, kw_only=True)
class JobLeft(Event):
    KIND = "job-left"

    kind: str  # an `ExitKind`, or one of a later release
    reason: str


@dataclass(frozen=True, kw_only=True)
class StageFailure(Event):
    KIND = "failed"

    reason: str


@dataclass(frozen=True, kw_only=True)
class StageDone(Event):
    KIND = "done"

    outputs: dict[str, str]  # their paths
    warning: str | None = None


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
