"""The numbered slots of a stage's chain. Each stands for one job, and is claimed before that is submitted.

A slot has one outcome, set by whoever claims it first: its job `started`; it was `withdrawn`, and any job
that turns up for it leaves at once; or its job was `lost` before it ran a line of ours. On the disk a slot
is a "link", and its outcome a "fate".
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from campaign.base.disk import Record, claim, read_claim, read_record, write_record
from campaign.journal.layout import RunDir
from campaign_providers.jobs import JobInfo

SlotOutcome = Literal["started", "withdrawn", "lost"]


@dataclass
class JobSlot:
    """What one reader knows of a slot. Its records are replaced, and never changed in place."""

    stage: str
    number: int
    folder: Path
    intent: Record  # the job's name, the plan and commands behind it, and who claimed it
    submission: Record | None = None  # the job's id, or the error
    outcome_record: Record | None = None
    ending: Record | None = None  # set once the scheduler has said that no job of this slot is left

    @property
    def name(self) -> str:
        return str(self.intent["name"])

    @property
    def outcome(self) -> SlotOutcome | None:
        return self.outcome_record["fate"] if self.outcome_record else None

    @property
    def job(self) -> str | None:
        return (self.outcome_record or {}).get("job") or (self.submission or {}).get("job")

    @property
    def error(self) -> str | None:
        return (self.submission or {}).get("error")

    def ended_job(self) -> JobInfo:
        """What the scheduler said of a job that has ended."""
        said = self.ending or {}
        details = {key: said[key] for key in ("ending", "exit_code", "reason") if key in said}
        return JobInfo(self.job or "", "ended", **details)

    def refresh(self) -> None:
        if self.ending is None:
            ending = read_record(self.folder / "ended.json")
            self.submission = read_record(self.folder / "submitted.json")
            self.outcome_record = self.outcome_record or read_claim(self.folder / "fate")
            self.ending = ending  # last, since a slot that has ended is not read again

    def record_submission(self, **submission: Any) -> None:
        write_record(self.folder / "submitted.json", submission)
        self.submission = submission

    def record_ending(self, **ending: Any) -> None:
        write_record(self.folder / "ended.json", ending)
        self.ending = ending

    def set_outcome(self, outcome: SlotOutcome, **details: Any) -> bool:
        """False if the slot had one."""
        won = self.outcome_record is None and claim(self.folder / "fate", {"fate": outcome, **details})
        self.outcome_record = read_claim(self.folder / "fate")
        return won


def refresh_slots(run: RunDir, stage: str, known: list[JobSlot]) -> None:
    """Bring `known` up to date. Slots that have ended are not read again."""
    claims = run.slots(stage)
    for number in claims.numbers()[len(known) :]:
        known.append(JobSlot(stage, number, claims.path(number), claims.read(number)))
    for slot in known:
        slot.refresh()
        if slot.ending is None and run.is_copy_of(origin := Path(slot.intent["run"])):
            slot.ending = {"reason": f"it belongs to {origin}, of which this is a copy"}
