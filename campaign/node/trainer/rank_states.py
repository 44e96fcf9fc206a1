"""A rank's own small state, such as its random state and data position, and the copy that its partner keeps.

It is taken twice in a step: before the update, and at the step's end. Only the parts that changed travel.
"""

from __future__ import annotations

from typing import Optional

Parts = dict[str, bytes]
Changes = dict[str, Optional[bytes]]  # None for a part that is gone


def partner_of(rank: int, size: int) -> int:
    """The rank that keeps this one's state. Half the job away, it is unlikely to fail along with it."""
    return (rank + size // 2) % size


def kept_by(rank: int, size: int) -> int:
    """The rank whose state this one keeps."""
    return (rank - size // 2) % size


class RankStates:
    """One rank's states in its last two turns. A turn is a step, counted from 1 in this process."""

    def __init__(self) -> None:
        self._latest: Parts = {}
        self._states: dict[tuple[int, bool], Parts] = {}  # by turn, and whether it is of the step's end
        self.updates_alike = True  # so far, each update has changed the same here as on the partner

    def changes_to(self, parts: Parts) -> Changes:
        return _changes(self._latest, parts)

    def add(self, turn: int, at_end: bool, changes: Changes) -> None:
        merged = {**self._latest, **changes}
        self._latest = {name: part for name, part in merged.items() if part is not None}
        self._states = {key: parts for key, parts in self._states.items() if key[0] >= turn - 1}
        self._states[turn, at_end] = self._latest

    def at_end(self, turn: int) -> Parts | None:
        return self._states.get((turn, True))

    def completed_by(self, survivor: RankStates, turn: int) -> Parts | None:
        """The state at the turn's end, also if this rank was lost in its update. None in any doubt.

        A part that the update left alone on the survivor is taken as it was. One that was the same on both,
        as a scheduler's is, is taken from the survivor. Neither holds once an update has set them apart.
        """
        if (known := self.at_end(turn)) is not None:
            return known
        before = self._states.get((turn, False))
        theirs_before, theirs = survivor._states.get((turn, False)), survivor.at_end(turn)
        if before is None or theirs_before is None or theirs is None:
            return None
        updated = _changes(theirs_before, theirs)
        differs = any(before.get(name) != theirs_before.get(name) for name in updated)
        if differs or not self.updates_alike:
            return None
        return {name: part for name, part in {**before, **updated}.items() if part is not None}


def _changes(old: Parts, new: Parts) -> Changes:
    return {name: new.get(name) for name in {**old, **new} if old.get(name) != new.get(name)}
