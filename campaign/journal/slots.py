"""The numbered slots of a stage's chain. Each stands for one job, and is claimed before that is submitted.

A slot has one outcome, set by whoever claims it first: its job `started`; it was `withdrawn`, and any job
that turns up for it leaves at once; or its job was `lost` before it ran a line of ours. On the disk a slot
is a "link", and its outcome a "fate".

A purge may take any of a slot's records. Its job's name follows from its number, so the scheduler can still
be asked about it, and the journal tells whether it has started.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from campaign.base.disk import Record, claim, make_folder, read_claim, read_record, write_record
from campaign.journal.history import AttemptRecord, StageHistory
from campaign.journal.layout import RunDir, job_name
from campaign.journal.stage_version import StageVersion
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
    usage: Record = field(default_factory=dict)  # what was known then of its nodes and times

    @property
    def name(self) -> str:
        return str(self.intent["name"])

    @property
    def has_scheduler(self) -> bool:
        """False if its record and the stage's plans are both lost, so that nobody can be asked about it."""
        return self.intent.get("scheduler", "") is not None

    @property
    def outcome(self) -> SlotOutcome | None:
        return self.outcome_record["fate"] if self.outcome_record else None

    @property
    def passed_setup(self) -> bool:
        """Whether its job has started, and got past its script's set-up."""
        return self.outcome == "started" and not (self.outcome_record or {}).get("setup_failed")

    @property
    def job(self) -> str | None:
        return (self.outcome_record or {}).get("job") or (self.submission or {}).get("job")

    @property
    def error(self) -> str | None:
        return (self.submission or {}).get("error")

    @property
    def was_refused(self) -> bool:
        """Whether its submission failed, with no sign from the scheduler that another would fare better."""
        return (self.submission or {}).get("kind") == "refused"

    @property
    def met_full_queue(self) -> bool:
        return bool((self.submission or {}).get("queue_full"))

    @property
    def was_withdrawn_by_us(self) -> bool:
        """As against a job that was found gone, whose withdrawal has no time."""
        return self.outcome == "withdrawn" and "time" in (self.outcome_record or {})

    def ended_job(self) -> JobInfo:
        """What the scheduler said of a job that has ended."""
        said = {**self.usage, **(self.ending or {})}
        keys = ("ending", "exit_code", "reason", "nodes", "started", "ended")
        details = {key: said[key] for key in keys if key in said}
        return JobInfo(self.job or "", "ended", **details)

    def refresh(self) -> None:
        if self.ending is None:
            ending = read_record(self.folder / "ended.json")
            self.submission = read_record(self.folder / "submitted.json") or self.submission
            self.outcome_record = self.outcome_record or read_claim(self.folder / "fate")
            if ending is not None:
                self.usage = read_record(self.folder / "usage.json") or {}
            self.ending = ending  # last, since a slot that has ended is not read again

    def record_submission(self, **submission: Any) -> None:
        self._write("submitted.json", submission)
        self.submission = submission

    def record_usage(self, **usage: Any) -> None:
        """Before the ending, and apart from it, since the first release refuses new fields there."""
        self._write("usage.json", usage)
        self.usage = usage

    def record_ending(self, **ending: Any) -> None:
        self._write("ended.json", ending)
        self.ending = ending

    def record_lost_hosts(self, hosts: Iterable[str]) -> None:
        """Those that fell silent in its job. The scheduler may take minutes to find that they are down."""
        self._write("lost-hosts.json", {"hosts": sorted(hosts)})

    def read_lost_hosts(self) -> list[str]:
        return list((read_record(self.folder / "lost-hosts.json") or {}).get("hosts", ()))

    def _write(self, name: str, record: Record) -> None:
        make_folder(self.folder)
        write_record(self.folder / name, record)

    def set_outcome(self, outcome: SlotOutcome, **details: Any) -> bool:
        """False if the slot had one."""
        won = self.outcome_record is None and claim(self.folder / "fate", {"fate": outcome, **details})
        self.outcome_record = read_claim(self.folder / "fate") or self.outcome_record
        return won


def has_replaced_a_job(slots: Sequence[JobSlot]) -> bool:
    """Whether, since the chain's last job started, one has been given up because it could never start."""
    unstarted = takewhile(lambda slot: slot.outcome != "started", reversed(slots))
    return any(slot.outcome == "lost" and "reason" in (slot.outcome_record or {}) for slot in unstarted)


def refresh_slots(
    run: RunDir,
    stage: str,
    known: list[JobSlot],
    version: StageVersion | None,
    history: StageHistory,
    at_least: int = 0,
) -> None:
    """Bring `known` up to date, with one slot for each number. Slots that have ended are not read again."""
    claims = run.slots(stage)
    first_attempts = {attempt.slot: attempt for attempt in reversed(history.attempts)}
    newest_to_train = max(first_attempts, default=0)
    if version and version.origin != "launch":  # which numbers its runs, but has no chain
        at_least = max(at_least, newest_to_train)
    for number in range(len(known) + 1, max(claims.last(), at_least) + 1):
        intent = claims.read_if_there(number)
        stand_in = intent or _lost_intent(run, stage, number, version, first_attempts.get(number))
        known.append(slot := JobSlot(stage, number, claims.path(number), stand_in))
        if intent is None and number < newest_to_train:  # no need to look for its job
            slot.refresh()
            slot.ending = slot.ending or {}
    for slot in known:
        slot.refresh()
        if slot.outcome_record is None and (attempt := first_attempts.get(slot.number)):
            slot.outcome_record = _lost_start(attempt)
        if slot.ending is None and run.is_copy_of(origin := Path(slot.intent["run"])):
            slot.ending = {"reason": f"it belongs to {origin}, of which this is a copy"}


def _lost_intent(
    run: RunDir, stage: str, number: int, version: StageVersion | None, attempt: AttemptRecord | None
) -> Record:
    """What the slot's record will have said. With no plan either, no scheduler is known to ask."""
    source = attempt or version
    return {
        "name": job_name(run.name, run.tag, stage, number),
        "run": str(run.path),
        "scheduler": version.stage.site.scheduler if version else None,
        "account": version.stage.site.account if version else None,
        "generation": source.generation if source else 0,
        "revision": source.revision if source else 0,
        "order": attempt.last_command if attempt else 0,
        "after": None,
        "claimer": {"host": "", "pid": 0, "since": 0, "link": None},
        "time": attempt.started if attempt else 0,
    }


def _lost_start(attempt: AttemptRecord) -> Record:
    return {
        "fate": "started",
        "job": attempt.job,
        "order": attempt.last_command,
        "time": attempt.started,
        "deadline": None,
        "hosts": [*attempt.hosts, *attempt.spares],
    }
