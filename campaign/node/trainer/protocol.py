"""What a job and its trainer tell each other.

The job's settings for an attempt come as JSON in one variable. Its orders come through the stop file and the
interval file, which only the leading rank reads. The trainer's reports go through its node's agent, and so
do the orders of a save on failure. Keys and kinds are only ever added, and both sides pass over those that
they do not know. `VERSION` changes only if that cannot hold.
"""

from __future__ import annotations

import json
import os
from typing import Literal, TypedDict, Union

VERSION = 1
VARIABLE = "CAMPAIGN_TRAINER"
# The folder, among a stage's checkpoints, of the saves that the job has ordered. The Trainer pushes no `_*`.
ORDERED = "_ordered"
NOT_FINISHED = 75

# What a trainer may say that it can do:
#   steps   it reports every step, so the log is not read for them
#   resume  it loads the checkpoint that it is given, and reports the end of its training
#   save    it saves at the advised interval, and saves and leaves when asked
#   leave   it cannot be ordered to save, but when asked to leave it does so after its own next save
#   skip    it leaves out the updates of the steps that it is given
#   replay  it repeats steps deterministically, with each host on another's share of the batch
#   keep    it never deletes or rewrites a checkpoint, so other stages can read them in place
#   save-on-failure  after a failure its surviving ranks save the current step
#   mirror  it keeps a recent snapshot in the nodes' memory, and resumes from that
Capability = Literal[
    "steps", "resume", "save", "leave", "skip", "replay", "keep", "save-on-failure", "mirror"
]


class AdapterEntry(TypedDict):
    name: str
    path: str
    modules: list[str]
    preload: list[str]


class MirrorSettings(TypedDict):
    attempt: int  # this one's number
    since: int  # the first attempt whose snapshots may be resumed from
    checkpoint: int  # the step of `CAMPAIGN_RESUME`, or 0
    suspect: str | None  # one of its hosts that is suspected of wrong results
    may_exhaust_memory: bool  # so none is kept


class AttemptSettings(TypedDict, total=False):
    version: int
    adapters: list[AdapterEntry]
    owner: str  # the stage and its generation
    claims: str  # a folder that says which stage saves into which of the scripts' own folders
    folder: str  # of this attempt
    resume_layout: str  # of `CAMPAIGN_RESUME`
    start_from: str  # a branch's parent
    discarded_since: float  # set after a rollback or damage: when the stage first ran
    orders_saves: bool
    grace: float  # seconds before the deadline at which the trainer is asked to leave
    save_at: list[int]  # steps whose checkpoint another stage waits for
    script_layout: str  # of the checkpoints that the script itself makes in the stage's folder, if it does
    trains_again: bool  # an earlier attempt has trained more than once
    guard: bool
    on_failure: Literal["auto", "always"]  # by default, or asked for; left out if it is off
    mirror: MirrorSettings  # left out if no snapshots are to be kept
    skip: list[list[int]]  # each a first and a last step
    replay: list[list[int]]


def read_settings() -> AttemptSettings:
    """Empty outside a job, and under a job that speaks another version."""
    settings: AttemptSettings = json.loads(os.environ.get(VARIABLE) or "{}")
    return settings if settings.get("version") == VERSION else {}


def spans(pairs: list[list[int]]) -> list[range]:
    return [range(first, last + 1) for first, last in pairs]


class HelloReport(TypedDict, total=False):
    """Training is about to begin. It is sent again on each new connection."""

    kind: Literal["hello"]
    name: str
    can: list[Capability]
    cannot: list[Capability]  # takes back what an earlier one has said
    counts: bool  # it counts the updates of a loop that the script has written, whose total it cannot know
    run: int  # counts the trainings of one attempt, from 1
    step: int  # that it has resumed at
    from_mirror: bool  # and not from its checkpoint
    total: int | None
    saves_in: str | None  # the folder of the script's own saves
    imported: list[str]  # those of the adapters' `preload` that it has imported


class StepsReport(TypedDict):
    kind: Literal["steps"]
    rows: list[tuple[int, float | None, float | None]]  # a step, its loss and its gradient norm


class MetricsReport(TypedDict):
    kind: Literal["metrics"]
    step: int
    values: dict[str, float]


class PhaseReport(TypedDict):
    kind: Literal["phase"]
    name: str | None  # such as "evaluation", "save" or "compile"; None is training


class SavedReport(TypedDict):
    kind: Literal["saved"]
    step: int
    stall: float  # seconds for which training stood still


class StepReport(TypedDict):
    """The trainer leaves as asked, training has ended, or the total is known."""

    kind: Literal["leaving", "finished", "total"]
    step: int


class AsideReport(TypedDict):
    """The adapter does nothing more in this attempt."""

    kind: Literal["aside"]
    why: str


class WarningReport(TypedDict):
    """Something that the user should be told. An empty text says that it holds no more."""

    kind: Literal["warning"]
    topic: str
    text: str


class NotFiniteReport(TypedDict):
    """A value went bad on this rank by itself, and not by way of another's."""

    kind: Literal["not-finite"]
    step: int
    host: str


class RejectedReport(TypedDict):
    """The checkpoint of `step` failed its probe, and that of `trusted` was the last to pass."""

    kind: Literal["rejected"]
    step: int
    trusted: int
    reason: str


class StorageWaitReport(TypedDict):
    """Sent every few seconds in a storage outage or a load that advances, so that the watchdog waits too."""

    kind: Literal["storage-wait"]


class FailedReport(TypedDict):
    """A rank has met an error, and keeps its state until the job releases it."""

    kind: Literal["failed"]
    rank: int
    host: str
    error: str


# How far a rank is with the update after its last whole step. After "failed" its state is of no use.
NextUpdate = Literal["not begun", "waiting", "updating", "failed"]


class HeldReport(TypedDict):
    """A rank's answer to `hold`, and again whenever it changes."""

    kind: Literal["held"]
    rank: int
    size: int
    host: str
    shard: str  # the same on ranks that are replicas of each other
    shards: int  # how many different ones there are
    turn: int  # the steps that it has ended in this process
    step: int  # the last of them
    next: NextUpdate
    keeps: int | None  # the rank whose own state it has, as of that step


class OrderDoneReport(TypedDict):
    kind: Literal["order-done"]
    rank: int
    id: int
    answer: list[str]


class OrderFailedReport(TypedDict):
    kind: Literal["order-failed"]
    rank: int
    why: str


class FailureOrder(TypedDict, total=False):
    """From the job to a rank. `failure_save.py` carries them out."""

    do: Literal["hold", "pass", "begin", "write", "commit", "release"]
    id: int
    seconds: float  # hold: for so long at most
    turn: int  # pass: make this turn's update, though not all have met; write: the turn to be written
    folder: str  # write, commit
    share: int  # write: this one of `of` shares of its tensors
    of: int
    for_partner: bool  # write: the state that it keeps for another rank too
    listings: str  # commit


TrainerReport = Union[
    HelloReport,
    StepsReport,
    MetricsReport,
    PhaseReport,
    SavedReport,
    StepReport,
    AsideReport,
    WarningReport,
    NotFiniteReport,
    RejectedReport,
    StorageWaitReport,
    FailedReport,
    HeldReport,
    OrderDoneReport,
    OrderFailedReport,
]
