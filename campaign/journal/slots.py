"""The links of a stage's chain. Each stands for one job, and is claimed before that is submitted.

A link has one fate, given by whoever claims it first: its job `started`; it was `withdrawn`, and any
job that turns up for it leaves at once; or its job was `lost` before it ran a line of ours.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from campaign.base.disk import Record, claim, read_claim, read_record, write_record
from campaign.journal.layout import RunDir

Fate = Literal["started", "withdrawn", "lost"]


@dataclass
class JobSlot:
    stage: str
    number: int
    folder: Path
    intent: Record  # the job's name, the declaration and orders behind it, and who claimed it
    submission: Record | None = None  # the job's id, or the error
    outcome: Record | None = None  # the fate
    ending: Record | None = None  # set once the scheduler has said that no job of this link is left

    @property
    def name(self) -> str:
        return str(self.intent["name"])

    @property
    def fate(self) -> Fate | None:
        return self.outcome["fate"] if self.outcome else None

    @property
    def job(self) -> str | None:
        return (self.outcome or {}).get("job") or (self.submission or {}).get("job")

    @property
    def error(self) -> str | None:
        return (self.submission or {}).get("error")

    def refresh(self) -> None:
        if self.ending is None:
            self.ending = read_record(self.folder / "ended.json")
            self.submission = read_record(self.folder / "submitted.json")
            self.outcome = self.outcome or read_claim(self.folder / "fate")

    def record_submission(self, **submission: Any) -> None:
        write_record(self.folder / "submitted.json", submission)
        self.submission = submission

    def record_ending(self, **ending: Any) -> None:
        write_record(self.folder / "ended.json", ending)
        self.ending = ending

    def seal(self, fate: Fate, **details: Any) -> bool:
        """Give the link its fate. False if it had one."""
        won = self.outcome is None and claim(self.folder / "fate", {"fate": fate, **details})
        self.outcome = read_claim(self.folder / "fate")
        return won


def refresh_links(run: RunDir, stage: str, known: list[JobSlot]) -> None:
    """Bring `known` up to date. Links that have ended are not read again."""
    claims = run.links(stage)
    for number in claims.numbers()[len(known) :]:
        known.append(JobSlot(stage, number, claims.path(number), claims.read(number)))
    for link in known:
        link.refresh()
        if link.ending is None and run.is_copy_of(origin := Path(link.intent["run"])):
            link.ending = {"reason": f"it belongs to {origin}, of which this is a copy"}
