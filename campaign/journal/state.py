"""Keeps a `Snapshot` of a run directory up to date, and appends to its plans and journal."""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from campaign.base import clock
from campaign.base.disk import Numbered, Record
from campaign.base.errors import BadInput
from campaign.base.files import exists
from campaign.base.storage import retrying
from campaign.journal.commands import OperatorCommands
from campaign.journal.event_log import EventLog
from campaign.journal.events import Event, UnreadableEvent, decode, encode
from campaign.journal.fold import HistoryBuilder
from campaign.journal.history import History
from campaign.journal.layout import RunDir
from campaign.journal.plans import Plans
from campaign.journal.slots import JobSlot, refresh_slots
from campaign.journal.snapshot import Snapshot
from campaign.journal.stage_status import StageStatus, StageStatuses
from campaign.journal.stage_version import StageVersion, stored_form

log = logging.getLogger(__name__)


class State:
    """Each `refresh` reads only what is new, and replaces `snapshot`. It never asks the scheduler.

    Threads may share one: all that it hands out is immutable, or the caller's own copy.
    """

    def __init__(self, run: RunDir, writer: str = "driver") -> None:
        self.run = run
        self.snapshot = Snapshot()
        self._statuses = StageStatuses(self.snapshot, run)
        self._journal = EventLog(run.journal, writer)
        self._slots: defaultdict[str, list[JobSlot]] = defaultdict(list)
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
        return self._statuses.of(name)

    def _publish(self, snapshot: Snapshot) -> None:
        self.snapshot, self._statuses = snapshot, StageStatuses(snapshot, self.run)

    @retrying
    def refresh_commands(self) -> None:
        """Read new commands and plans. This is the cheap part of `refresh`, which a job does all the time."""
        with self._lock:
            commands, plans = self.commands, self.plans
            if records := _claims_after(self.run.commands, commands.last):
                commands = commands.followed_by(records)
            if records := _claims_after(self.run.plans, plans.revision):
                plans = plans.followed_by(records)
            self._publish(replace(self.snapshot, commands=commands, plans=plans))

    @retrying
    def refresh(self) -> None:
        with self._lock:
            builder = HistoryBuilder(self.history)

            def pass_over(why: str) -> None:
                log.debug("A journal event is passed over: %s.", why)
                builder.count_unreadable(why)

            def take(record: Record) -> None:
                try:
                    builder.apply(decode(record))
                except UnreadableEvent as error:
                    pass_over(str(error))

            try:
                self._journal.feed(take, pass_over)
            finally:  # what was read before an error is not read again
                self._publish(replace(self.snapshot, history=builder.build()))
            self.refresh_commands()

    @retrying
    def slots(self, name: str) -> list[JobSlot]:
        """The stage's chain, read afresh."""
        with self._lock:
            refresh_slots(self.run, name, self._slots[name])
            return [replace(slot) for slot in self._slots[name]]

    def version_in(self, revision: int, name: str) -> StageVersion:
        """The stage as that plan declared it, even if the plan is newer than the snapshot."""
        if revision > self.plans.revision:
            self.refresh_commands()
        return self.plans.in_revision(revision, name)

    def stage_named(self, name: str) -> StageVersion:
        """For a name that a user typed."""
        stages = self.plans.stages
        if name not in stages:
            raise BadInput(f"{self.run.name} has no stage {name!r}; it has {', '.join(stages)}")
        return stages[name]

    def write_plan(
        self, stages: Mapping[str, StageVersion], removed: Sequence[str] = (), expected: int | None = None
    ) -> bool:
        """Write the plan after `expected`, or after the last one read. False if that number is taken."""
        stored = {name: stored_form(version) for name, version in stages.items()}
        number = (self.plans.revision if expected is None else expected) + 1
        won = self.run.plans.claim(number, {"time": clock.now(), "stages": stored, "removed": list(removed)})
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
        self.refresh()


def _claims_after(claims: Numbered, last: int) -> list[Record]:
    numbers = itertools.takewhile(lambda number: exists(claims.path(number)), itertools.count(last + 1))
    return [claims.read(number) for number in numbers]
