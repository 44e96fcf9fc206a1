"""Folds events into a `History`. It touches no disk, and never changes a history that it has handed out."""

import functools
import sys
from collections.abc import Iterable
from dataclasses import replace
from types import MappingProxyType

from campaign.journal import events
from campaign.journal.events import Event
from campaign.journal.history import (
    AttemptRecord,
    Generation,
    History,
    LossOfCheckpoint,
    Rollback,
    StageHistory,
)
from campaign.journal.progress_rule import is_progress, snapshot_is_progress

_loss = functools.lru_cache(maxsize=64)(LossOfCheckpoint)  # a long run prunes thousands for one reason


def fold(new: Iterable[Event], before: History | None = None) -> History:
    builder = HistoryBuilder(before or History())
    for event in new:
        builder.apply(event)
    return builder.build()


class HistoryBuilder:
    """Applies events to working copies of the stages that they touch. `build` ends its use."""

    def __init__(self, before: History) -> None:
        self._history = before
        self._stages: dict[str, _StageDraft] = {}
        self._incidents: dict[str, list[events.HostIncident]] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, events.HostIncident):
            self._incidents.setdefault(event.host, []).append(event)
            return
        if event.stage not in self._stages:
            self._stages[event.stage] = _StageDraft(self._history.stage(event.stage))
        self._stages[event.stage].apply(event)

    def count_unreadable(self, why: str) -> None:
        old = self._history
        self._history = replace(
            old, unreadable=old.unreadable + 1, first_unreadable=old.first_unreadable or why
        )

    def build(self) -> History:
        old = self._history
        if not self._stages and not self._incidents:
            return old
        stages = {name: draft.freeze() for name, draft in self._stages.items()}
        incidents = {host: (*old.host_incidents.get(host, ()), *new) for host, new in self._incidents.items()}
        return replace(
            old,
            stages=MappingProxyType({**old.stages, **stages}),
            host_incidents=MappingProxyType({**old.host_incidents, **incidents}),
        )


class _StageDraft:
    def __init__(self, old: StageHistory) -> None:
        self.old = old
        self.attempts = list(old.attempts)
        self.job_exits = dict(old.job_exits)
        self.generations: dict[int, _GenerationDraft] = {}

    def freeze(self) -> StageHistory:
        changed = {number: draft.freeze() for number, draft in self.generations.items()}
        generations = MappingProxyType({**self.old.generations, **changed})
        return StageHistory(tuple(self.attempts), generations, MappingProxyType(self.job_exits))

    def apply(self, event: Event) -> None:
        if event.generation not in self.generations:
            old = self.old.generations.get(event.generation) or Generation()
            self.generations[event.generation] = _GenerationDraft(old)
        generation = self.generations[event.generation]
        match event:
            case events.CheckpointCommitted():
                has_run = bool(self.attempts) and self.attempts[-1].generation == event.generation
                adopted = event.adopted or not has_run
                if generation.commit(event, adopted) and has_run:
                    self._note_commit(generation, event)
            case events.CheckpointLost():
                generation.lose(event)
            case events.AttemptStarted():
                self.attempts.append(_started(event))
            case events.AttemptEnded():
                self._end_attempt(event)
            case events.TrainingBegan() if self.attempts and self.attempts[-1].number == event.attempt:
                self.attempts[-1] = replace(
                    self.attempts[-1],
                    trainer=event.trainer,
                    can=event.can,
                    first_step=event.first_step,
                    imported=event.imported,
                )
                if event.mirror_step and not self.attempts[-1].from_mirror:
                    self._note_mirror(event.mirror_step)
            case events.StepsAdvanced() if self.attempts:
                self._note_progress(generation)
            case events.JobLeft():
                self.job_exits[event.slot or 0] = event
            case events.FaultInjected() if self.attempts:
                drilled = MappingProxyType({**generation.rest.drilled, event.index: event.host})
                generation.rest = replace(generation.rest, drilled=drilled)
                self.attempts[-1] = replace(self.attempts[-1], drilled=True)
            case events.RollbackOrdered():
                generation.roll_back(event, len(self.attempts))
            case events.ReplayPassed() if replay := generation.rest.open_replay:
                if event.host and 0 < replay.attempt <= len(self.attempts):
                    place = replay.attempt - 1
                    self.attempts[place] = replace(self.attempts[place], blame=(event.host,))
                generation.rest = replace(generation.rest, open_replay=None)
            case _:
                generation.apply(event)

    def _note_mirror(self, step: int) -> None:
        """A snapshot ends with its job, so it is no progress of the job's."""
        *earlier, attempt = self.attempts
        self.attempts[-1] = replace(attempt, resumed_from=step, from_mirror=True)
        if earlier and snapshot_is_progress(earlier, step):
            self.attempts[-2] = replace(earlier[-1], progressed=True)

    def _note_commit(self, generation: "_GenerationDraft", event: events.CheckpointCommitted) -> None:
        attempt, on_failure = self.attempts[-1], generation.rest.saved_on_failure
        if is_progress(attempt, event, generation.committed_at, on_failure):
            self._note_progress(generation)
        elif not event.on_failure:  # the job, at least, has shown that it can save in time
            generation.progress_slot = attempt.slot

    def _note_progress(self, generation: "_GenerationDraft") -> None:
        if not self.attempts[-1].progressed:
            self.attempts[-1] = replace(self.attempts[-1], progressed=True)
        generation.progress_slot = self.attempts[-1].slot

    def _end_attempt(self, event: events.AttemptEnded) -> None:
        """The first record of an end stands: a cut-off job's own may come after its successor's."""
        places = range(len(self.attempts) - 1, -1, -1)
        place = next((place for place in places if self.attempts[place].number == event.attempt), None)
        if place is not None and self.attempts[place].ended is None:
            self.attempts[place] = _ended(self.attempts[place], event)


class _GenerationDraft:
    """What changes with every checkpoint is kept mutable here. The other fields are in `rest`."""

    def __init__(self, old: Generation) -> None:
        self.rest = old
        self.checkpoints = dict(old.checkpoints)
        self.committed_at = dict(old.committed_at)
        self.lost = dict(old.lost)
        self.adopted = set(old.adopted)
        self.guessed = set(old.guessed)
        self.doubted = set(old.doubted)
        self.highest = old.highest
        self.progress_slot = old.progress_slot

    def freeze(self) -> Generation:
        return replace(
            self.rest,
            checkpoints=MappingProxyType(self.checkpoints),
            committed_at=MappingProxyType(self.committed_at),
            lost=MappingProxyType(self.lost),
            adopted=frozenset(self.adopted),
            guessed=frozenset(self.guessed),
            doubted=frozenset(self.doubted),
            highest=self.highest,
            progress_slot=self.progress_slot,
        )

    def commit(self, event: events.CheckpointCommitted, adopted: bool) -> bool:
        """Returns whether the checkpoint is past all earlier ones."""
        if self.rest.pending_rollback is not None:
            return False
        step = event.step
        self.checkpoints[step], self.committed_at[step] = event.path, event.time
        self.lost.pop(step, None)
        if adopted:
            self.adopted.add(step)
        else:
            self.adopted.discard(step)
        if event.guessed:
            self.guessed.add(step)
        else:
            self.guessed.discard(step)
        if self.rest.unrecognised or not (event.guessed or self.rest.has_layout):
            self.rest = replace(self.rest, unrecognised=None, has_layout=not event.guessed)
        if event.doubted:
            self.doubted.add(step)
        if event.on_failure != (step in self.rest.saved_on_failure):
            self.rest = replace(self.rest, saved_on_failure=frozenset(self.rest.saved_on_failure ^ {step}))
        if self.highest is not None and step <= self.highest:
            return False
        self.highest = step
        return not event.repeated

    def lose(self, event: events.CheckpointLost) -> None:
        self.checkpoints.pop(event.step, None)
        if event.mistaken:
            self.committed_at.pop(event.step, None)
            self.doubted.discard(event.step)
            self.highest = max(self.checkpoints, default=None)
            return
        self.lost[event.step] = _loss(event.reason, event.pruned)
        if event.place is not None:
            self.rest = replace(self.rest, set_aside=(*self.rest.set_aside, event))

    def roll_back(self, event: events.RollbackOrdered, attempt: int) -> None:
        steps = tuple(sorted(step for step in {*self.checkpoints, *self.doubted} if step > event.to_step))
        for step in steps:
            self.checkpoints.pop(step, None)
        self.doubted.difference_update(steps)
        rollback, pending = Rollback(event, steps, attempt), self.rest.pending_rollback
        self.rest = replace(
            self.rest,
            rollbacks=(*self.rest.rollbacks, rollback),
            pending_rollback=event.to_step if pending is None else min(event.to_step, pending),
            open_replay=rollback if event.replay else None,
            warning=None,
        )
        # Winning back the lost steps is progress. Going back to the start needs no checkpoint.
        self.lost = {step: loss for step, loss in self.lost.items() if step <= event.to_step}
        self.highest = max(self.checkpoints or self.lost, default=None)

    def apply(self, event: Event) -> None:
        match event:
            case events.CheckpointsCleared():
                self.doubted.difference_update(event.steps)
            case events.CheckpointsUnrecognised():
                self.rest = replace(
                    self.rest,
                    unrecognised=event.reason,
                    unrecognised_path=event.path,
                    only_strays=event.stray,
                )
            case events.RollbackCompleted() if event.count == len(self.rest.rollbacks):
                self.rest = replace(self.rest, pending_rollback=None)
            case events.GuardNotice(action="warn"):
                self.rest = replace(self.rest, warning=event)
            case events.StageWarning():
                warnings = MappingProxyType({**self.rest.warnings, event.topic: event.reason})
                self.rest = replace(self.rest, warnings=warnings)
            case events.StageFailure():
                self.rest = replace(self.rest, failure=event)
            case events.BudgetSpent():
                self.rest = replace(self.rest, budget_spent=event)
            case events.StageDone():
                self.rest = replace(self.rest, done=event)


def _started(event: events.AttemptStarted) -> AttemptRecord:
    return AttemptRecord(
        number=event.attempt,
        generation=event.generation,
        revision=event.revision,
        slot=event.slot or 0,
        job=event.job or "",
        hosts=tuple(map(sys.intern, event.hosts)),
        last_command=event.last_command,
        started=event.time,
        spares=event.spares,
        without_heartbeat=event.without_heartbeat,
        resumed_from=event.resumed_from,
    )


def _ended(attempt: AttemptRecord, event: events.AttemptEnded) -> AttemptRecord:
    return replace(
        attempt,
        ended=event.time if event.last_seen is None else event.last_seen,
        cut_off=event.last_seen is not None,
        scope=event.scope,
        cause=event.cause,
        blame=event.blame,
        reason=event.reason,
        evidence=event.evidence,
        action=event.action,
        decision=event.decision,
        counts=event.counts,
        step=event.step,
        total=event.total,
        longest_gap=event.longest_gap,
        timed_out_after=event.timed_out_after,
        save_stall=event.save_stall,
        save_cost=event.save_cost,
        trained_for=event.trained_for,
        failure_save_step=event.failure_save_step,
        failure_save_seconds=event.failure_save_seconds,
    )
