"""What has happened, as a pure fold over the journal's events."""

import operator
import sys
from collections import defaultdict
from dataclasses import dataclass, field

from campaign.journal.event_log import Event


@dataclass
class AttemptRecord:
    number: int
    generation: int
    revision: int
    link: int
    job: str
    hosts: tuple[str, ...]
    order: int  # the last order given before it started
    started: float
    spares: tuple[str, ...] = ()
    unheard: int = 0  # nodes whose heartbeats did not get through
    resumed_from: int | None = None
    progressed: bool = False
    ended: float | None = None
    scope: str = "none"
    cause: str = "none"
    blame: tuple[str, ...] = ()
    reason: str = ""
    evidence: tuple[str, ...] = ()
    action: str | None = None
    decision: str = ""  # why that action
    step: int | None = None  # the last one logged
    longest_gap: float = 0  # between two signs of progress
    cut_pause: float = 0  # the gap at which the learned limit ended it, with no rank plainly stuck
    save_stall: float = 0  # in all, as our own checkpointer logs it
    save_cost: float | None = None  # of one save, logged or inferred
    drilled: bool = False
    counts: bool = False  # against the budgets


@dataclass
class Generation:
    """One run of a stage, from step 0."""

    checkpoints: dict[int, str] = field(default_factory=dict)  # trusted ones: step to path in their folder
    committed_at: dict[int, float] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)  # those that were set aside or deleted, and why
    setbacks: list[dict[str, object]] = field(default_factory=list)  # trusted checkpoints that were set aside
    doubted: set[int] = field(default_factory=set)  # not to be branched from until the guard clears them
    unrecognised: str | None = None  # why none of the several that the trainer has written is whole
    highest: int | None = None
    progress_link: int = 0  # the last link whose job made progress
    rollbacks: list[Event] = field(default_factory=list)  # each with the `steps` that it set aside
    pending_rollback: int | None = None  # checkpoints after this step still have to be moved
    open_replay: Event | None = None  # the rollback whose steps are being replayed
    warning: Event | None = None  # the guard's latest
    failure: Event | None = None
    drilled: dict[int, str] = field(default_factory=dict)  # index of the fault to the host that took it


@dataclass
class StageHistory:
    attempts: list[AttemptRecord] = field(default_factory=list)
    generations: defaultdict[int, Generation] = field(default_factory=lambda: defaultdict(Generation))
    departures: dict[int, Event] = field(default_factory=dict)  # by link: why its job left


class History:
    def __init__(self) -> None:
        self.stages: defaultdict[str, StageHistory] = defaultdict(StageHistory)
        self.accusations: defaultdict[str, list[Event]] = defaultdict(list)  # by host

    def apply(self, event: Event) -> None:
        """An event is passed over if it is damaged, or of a kind that this release does not know."""
        try:
            self._apply(event)
        except (LookupError, TypeError, AttributeError):
            return

    def _apply(self, event: Event) -> None:
        kind = event["event"]
        stage = self.stages[event["stage"]]
        generation = stage.generations[event["generation"]]
        if kind == "attempt-started":
            stage.attempts.append(_started(event))
        elif kind == "attempt-ended":
            _end(stage, event)
        elif kind in ("rollback", "rolled-back", "replay-passed", "guard"):
            _follow_guard(stage, generation, event)
        elif kind == "checkpoint" and generation.pending_rollback is None:
            step = operator.index(event["step"])
            generation.checkpoints[step], generation.committed_at[step] = event["path"], event["time"]
            generation.lost.pop(step, None)
            if event.get("doubted"):
                generation.doubted.add(step)
            if generation.highest is None or step > generation.highest:
                generation.highest = step
                _progress(stage, generation, event)
        elif kind == "checkpoints-cleared":
            generation.doubted.difference_update(event["steps"])
        elif kind == "checkpoints-unrecognised":
            generation.unrecognised = event["reason"]
        elif kind == "progress":
            _progress(stage, generation, event)
        elif kind == "checkpoint-lost":
            generation.checkpoints.pop(event["step"], None)
            generation.lost[event["step"]] = event["reason"]
            if "place" in event:
                generation.setbacks.append({key: event[key] for key in ("step", "reason", "place", "time")})
        elif kind == "failed":
            generation.failure = event
        elif kind == "drill":
            generation.drilled[event["index"]] = event["host"]
            stage.attempts[-1].drilled = True
        elif kind == "job-left":
            stage.departures[event["link"]] = event
        elif kind == "host":
            self.accusations[event["host"]].append(event)


def _started(event: Event) -> AttemptRecord:
    return AttemptRecord(
        number=event["attempt"],
        generation=event["generation"],
        revision=event["revision"],
        link=event["link"],
        job=event["job"],
        hosts=tuple(map(sys.intern, event["hosts"])),
        order=event["order"],
        started=event["time"],
        spares=tuple(event["spares"]),
        unheard=event["unheard"],
        resumed_from=event["resumed_from"],
    )


def _end(stage: StageHistory, event: Event) -> None:
    """The first word on an attempt stands: a cut-off job's own may come after its successor's."""
    attempt = next((old for old in reversed(stage.attempts) if old.number == event["attempt"]), None)
    if attempt and attempt.ended is None:
        attempt.ended = event.get("last_seen", event["time"])
        attempt.blame, attempt.evidence = tuple(event["blame"]), tuple(event["evidence"])
        for key in ("scope", "cause", "reason", "action", "decision", "step", "longest_gap", "counts"):
            setattr(attempt, key, event[key])
        attempt.save_stall, attempt.save_cost = event.get("save_stall", 0), event.get("save_cost")
        attempt.cut_pause = event.get("cut_pause", 0)


def _follow_guard(stage: StageHistory, generation: Generation, event: Event) -> None:
    kind = event["event"]
    if kind == "rollback":
        to_step = event["to_step"]
        steps = sorted(step for step in {*generation.checkpoints, *generation.doubted} if step > to_step)
        for step in steps:
            generation.checkpoints.pop(step, None)
        generation.doubted.difference_update(steps)
        generation.rollbacks.append({**event, "steps": steps, "attempt": len(stage.attempts)})
        pending = generation.pending_rollback
        generation.pending_rollback = to_step if pending is None else min(to_step, pending)
        generation.open_replay = generation.rollbacks[-1] if event["replay"] else None
        generation.warning = None
        # Winning back the lost steps is progress. Going back to the start needs no checkpoint.
        generation.lost = {step: why for step, why in generation.lost.items() if step <= to_step}
        generation.highest = max(generation.checkpoints or generation.lost, default=None)
    elif kind == "rolled-back" and event["count"] == len(generation.rollbacks):
        generation.pending_rollback = None
    elif kind == "replay-passed" and generation.open_replay:
        if event["host"]:
            stage.attempts[generation.open_replay["attempt"] - 1].blame = (event["host"],)
        generation.open_replay = None
    elif kind == "guard" and event["action"] == "warn":
        generation.warning = event


def _progress(stage: StageHistory, generation: Generation, event: Event) -> None:
    """Checkpoints that lay there before the first attempt are nobody's progress."""
    if stage.attempts and stage.attempts[-1].generation == event["generation"]:
        stage.attempts[-1].progressed = True
        generation.progress_link = stage.attempts[-1].link
