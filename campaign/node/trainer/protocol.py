"""What a job and its trainer tell each other.

The job's settings for an attempt come as JSON in one variable. Its orders come through the stop file and the
interval file, which only the leading rank reads. The trainer's reports go through its node's agent. Keys and
kinds are only ever added, and both sides pass over those that they do not know. `VERSION` changes only if
that cannot hold.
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
Capability = Literal["steps", "resume", "save", "leave", "skip", "replay", "keep"]


class AdapterEntry(TypedDict):
    name: str
    path: str
    modules: list[str]
    preload: list[str]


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
    """Sent every few seconds by a rank that waits out a storage outage, so that the watchdog waits too."""

    kind: Literal["storage-wait"]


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
]
