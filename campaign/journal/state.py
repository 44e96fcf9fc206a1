"""Keeps a `Snapshot` of a run directory up to date, and appends to its plans and journal."""

import logging
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import Numbered, Record, claim, make_folder, read_claim
from campaign.base.errors import BadInput
from campaign.base.files import exists
from campaign.base.storage import may_pass, optional, retrying
from campaign.journal.commands import OperatorCommands
from campaign.journal.event_log import EventLog
from campaign.journal.events import AttemptStarted, Event, UnreadableEvent, decode, encode
from campaign.journal.fold import HistoryBuilder
from campaign.journal.history import History
from campaign.journal.layout import IDENTITY, RunDir
from campaign.journal.lost_commands import stand_ins
from campaign.journal.plans import Plans
from campaign.journal.slots import JobSlot, refresh_slots
from campaign.journal.snapshot import Snapshot
from campaign.journal.stage_status import StageStatus, StageStatuses
from campaign.journal.stage_version import StageVersion, split_additions, stored_form
from campaign.spec.problems import listing
from campaign.spec.stage import BestChoice, Budget

log = logging.getLogger(__name__)


class State:
    """Each `refresh` reads only what is new, and replaces `snapshot`. It never asks the scheduler.

    Threads may share one: all that it hands out is immutable, or the caller's own copy. Records that a purge
    has taken are passed over: `plans.py`, `lost_commands.py` and `slots.py` say what takes their place.
    """

    def __init__(self, run: RunDir, writer: str = "driver") -> None:
        self.run = run
        self.snapshot = Snapshot()
        self._statuses = StageStatuses(self.snapshot, run)
        self._journal = EventLog(run.journal, writer)
        self._slots: defaultdict[str, list[JobSlot]] = defaultdict(list)
        self._claims_read: list[tuple[Numbered, int, Record]] = []  # to write again if they are lost
        self._commands_seen: list[tuple[int, float]] = []  # each number, and when the journal first noted it
        self._listed: set[Path] = set()  # after one listing, a look for the next number is enough
        self._restored_at = clock.monotonic()
        self._lock = threading.RLock()
        self.refresh()

    @property
    def plans(self) -> Plans:
        return self.snapshot.plans

    @property
    def commands(self) -> OperatorCommands:
        return self.snapshot.commands

    @property
    def history(self) -> History:
        return self.snapshot.history

    def status(self, name: str) -> StageStatus:
        if self.plans.lost:
            return StageStatus("stopped", str(self.plans.loss()))
        return self._statuses.of(name)

    def is_dropped(self, name: str) -> bool:
        """Whether it is a variant that its sweep does not wait for any more."""
        return self._statuses.is_dropped(name)

    def _publish(self, snapshot: Snapshot) -> None:
        self.snapshot, self._statuses = snapshot, StageStatuses(snapshot, self.run)

    @retrying
    def refresh_commands(self) -> None:
        """Read new commands and plans. This is the cheap part of `refresh`, which a job does all the time."""
        with self._lock:
            commands, plans = self.commands, self.plans
            new = self._claims_after(self.run.commands, commands.last)
            if records := self._claims_after(self.run.plans, plans.revision):
                plans = plans.followed_by(records.values())
            if None not in new.values():
                commands = commands.followed_by(filter(None, new.values())) if new else commands
            else:
                commands = self._with_lost_commands(commands, new, plans)
            self._publish(replace(self.snapshot, commands=commands, plans=plans))

    def _claims_after(self, claims: Numbered, last: int) -> dict[int, Record | None]:
        """None for each that is lost."""
        highest = claims.highest_known if claims.folder in self._listed else claims.last()
        self._listed.add(claims.folder)
        claims.note_used(highest := max(highest, last))
        while exists(claims.path(highest + 1)):
            highest += 1
        records = {number: claims.read_if_there(number) for number in range(last + 1, highest + 1)}
        self._claims_read += [(claims, number, record) for number, record in records.items() if record]
        claims.note_used(highest)
        return records

    def _with_lost_commands(
        self, commands: OperatorCommands, new: Mapping[int, Record | None], plans: Plans
    ) -> OperatorCommands:
        chains = {name: self._read_slots(name, plans) for name in plans.readable}
        for number, stored in new.items():
            later = self._commands_seen[bisect_left(self._commands_seen, (number, 0)) :]
            seen_at = later[0][1] if later else clock.now()
            records = [stored] if stored else stand_ins(number, seen_at, commands, self.history, chains)
            commands = commands.with_numbered((number, record) for record in records)
        return commands

    def keep_claim(self, claims: Numbered, number: int, record: Record) -> None:
        """Have `restore_records` look after a claim that lies outside the run directory."""
        with self._lock:
            if all(old.folder != claims.folder or place != number for old, place, _ in self._claims_read):
                self._claims_read.append((claims, number, record))

    def restore_records(self, if_due: bool = False) -> None:
        """Write again the identity, plans and commands that were read here and have since been lost.

        It looks at every record, so `if_due` keeps it to one look a second on average.
        """
        if if_due and clock.monotonic() - self._restored_at < max(60, len(self._claims_read)):
            return
        self._restored_at = clock.monotonic()
        with optional("restore lost records"):
            run = self.run
            if not exists(run.plans.folder) and not exists(run.commands.folder):
                return  # its user has deleted the campaign
            identity = read_claim(run.path / IDENTITY)
            if identity is None:
                claim(run.path / IDENTITY, run.identity)
            elif identity["id"] != run.id:
                return  # and has started another in its place
            for claims, number, record in list(self._claims_read):
                claims.restore(number, record)

    @retrying
    def refresh(self) -> None:
        with self._lock:
            builder = HistoryBuilder(self.history)

            def pass_over(why: str) -> None:
                log.debug("A journal event is passed over: %s.", why)
                builder.count_unreadable(why)

            def take(record: Record) -> None:
                try:
                    builder.apply(event := decode(record))
                    self._note_numbers(event)
                except UnreadableEvent as error:
                    pass_over(str(error))

            try:
                self._journal.feed(take, pass_over)
            finally:  # what was read before an error is not read again
                self._publish(replace(self.snapshot, history=builder.build()))
            self.refresh_commands()

    def _note_numbers(self, event: Event) -> None:
        """The journal shows that a command or a plan has existed, even if its whole folder is lost."""
        if event.last_command > (self._commands_seen[-1][0] if self._commands_seen else 0):
            self._commands_seen.append((event.last_command, event.time))
            self.run.commands.note_used(event.last_command)
        if isinstance(event, AttemptStarted):
            self.run.plans.note_used(event.revision)

    @retrying
    def slots(self, name: str) -> list[JobSlot]:
        """The stage's chain, as the disk has it now."""
        with self._lock:
            return [slot for slot in self._read_slots(name, self.plans) if slot.has_scheduler]

    @retrying
    def own_slot(self, name: str, number: int) -> JobSlot:
        """For the job that was submitted for this slot, which proves that the slot has existed."""
        with self._lock:
            slot = self._read_slots(name, self.plans, at_least=number)[number - 1]
        if not slot.has_scheduler:
            raise self.plans.loss()
        make_folder(slot.folder)
        return slot

    def _read_slots(self, name: str, plans: Plans, at_least: int = 0) -> list[JobSlot]:
        known = self._slots[name]
        if not all(slot.has_scheduler for slot in known):  # a plan may have come that fills them in
            known.clear()
        version = plans.readable.get(name) or plans.last_version(name)
        refresh_slots(self.run, name, known, version, self.history.stage(name), at_least)
        return [replace(slot) for slot in known]

    def version_in(self, revision: int, name: str) -> StageVersion:
        """The stage as that plan defined it, even if the plan is newer than the snapshot."""
        if revision > self.plans.revision:
            self.refresh_commands()
        return self.plans.in_revision(revision, name)

    def stage_named(self, name: str) -> StageVersion:
        """For a name that a user typed."""
        self.plans.require_whole()
        stages = self.plans.stages
        if name not in stages:
            raise BadInput(f"{self.run.name} has no stage {name!r}; it has {', '.join(stages)}")
        return stages[name]

    def running_stage(self, name: str) -> StageVersion:
        """`stage_named`, where a whole sweep will not do."""
        version = self.stage_named(name)
        if version.stage.sweep:
            raise BadInput(f"{name} is a sweep: name one of its variants, {listing(version.stage.variants)}")
        return version

    def write_plan(
        self,
        stages: Mapping[str, StageVersion],
        removed: Sequence[str] = (),
        expected: int | None = None,
        mends: bool = False,
        budget: Budget | None = None,
    ) -> bool:
        """Write the plan after `expected`, or after the last one read. False if that number is taken.

        While a plan is lost, only one that `mends` the loss may be written. Without a `budget`, it
        repeats the campaign's.
        """
        if not mends:
            self.plans.require_whole()
        stored = {name: split_additions(stored_form(version)) for name, version in stages.items()}
        number = (self.plans.revision if expected is None else expected) + 1
        plan = self._empty_plan(budget) | {
            "stages": {name: first for name, (first, _) in stored.items()},
            "additions": {name: added for name, (_, added) in stored.items()},
            "removed": list(removed),
        }
        won = self.run.plans.claim(number, plan | {"mends": True} if mends else plan)
        for name, version in stages.items() if won else ():
            if version.generation > 1 or version.origin == "branch":  # which no campaign file could tell
                with optional(f"leave a sign of {name} that outlasts its plan"):
                    make_folder(self.run.manifests(name, version.generation))
        self.refresh()
        return won

    def _empty_plan(self, budget: Budget | None = None) -> Record:
        repeated = {"campaign": self.run.identity, "budget": (budget or self.plans.budget).model_dump()}
        return {"time": clock.now(), "stages": {}, "removed": [], **repeated}

    def write_choices(self, version: StageVersion, choices: Mapping[str, BestChoice], expected: int) -> bool:
        """Write the plan after `expected`, which decides these inputs. False if that number is taken."""
        inputs = {key: choice.model_dump(mode="json") for key, choice in choices.items()}
        made = {version.stage.name: {"generation": version.generation, "inputs": inputs}}
        won = self.run.plans.claim(expected + 1, self._empty_plan() | {"choices": made})
        self.refresh()
        return won

    def record(self, about: StageVersion, event: Event) -> None:
        """Append the event to the journal, stamped with its stage and, unless it has one, the time."""
        self.refresh()
        stamped = replace(
            event,
            stage=about.stage.name,
            generation=about.generation,
            last_command=self.commands.last,
            time=event.time or round(clock.now(), 3),
        )
        self._journal.append(encode(stamped))
        try:
            self.refresh()
        except OSError as error:  # the event is recorded, so the caller must not try again
            if not may_pass(error):
                raise
            log.debug("Cannot read the journal just now: %s", error)
