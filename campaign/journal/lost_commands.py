"""Stands in for an operator's command whose record is lost, as after a purge of old files.

What it said is inferred from what followed. A stage that got a job afterwards was free to run. A stage whose
chain was taken off the queue, and has had no job since, was stopped. And since it may have been a pin, every
checkpoint from before it is kept.
"""

from collections.abc import Mapping, Sequence

from campaign.base.disk import Record
from campaign.journal.commands import OperatorCommands
from campaign.journal.history import History, StageHistory
from campaign.journal.slots import JobSlot


def stand_ins(
    number: int,
    seen_at: float,
    before: OperatorCommands,
    history: History,
    chains: Mapping[str, Sequence[JobSlot]],
) -> list[Record]:
    """The commands that take the place of the lost one. `seen_at` is a time by which it had been given."""
    went_on = [name for name, slots in chains.items() if _went_on(number, history.stage(name), slots)]
    stopped = [
        name
        for name, slots in chains.items()
        if name not in went_on and _was_halted(history.stage(name), slots)
    ]
    stop_of_all = before.stop("")
    if went_on and stop_of_all:  # what lifted it for these also lifted it for the stages that wait for them
        went_on += [name for name, slots in chains.items() if not slots and before.stop(name) == stop_of_all]
    details = {"by": f"order {number}, whose record is lost", "time": seen_at}
    return [
        {"action": "lost", "names": None, **details},
        {"action": "continue", "names": went_on, **details},
        {"action": "stop", "names": stopped, **details},
    ]


def _went_on(number: int, history: StageHistory, slots: Sequence[JobSlot]) -> bool:
    commands_seen = [attempt.last_command for attempt in history.attempts[-1:]]
    return any(seen >= number for seen in (*commands_seen, *(slot.intent["order"] for slot in slots)))


def _was_halted(history: StageHistory, slots: Sequence[JobSlot]) -> bool:
    last_exit = history.job_exits[max(history.job_exits)] if history.job_exits else None
    if last_exit and last_exit.kind == "stopped":
        return all(slot.outcome != "started" for slot in slots[last_exit.slot or 0 :])
    return any(slot.outcome == "withdrawn" and not slot.error for slot in slots[-1:])
