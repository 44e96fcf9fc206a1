"""Counts the trainings of one attempt, within a process and across the programs of its command."""

from __future__ import annotations

import os

from .link import debug

_FILE = "trained"  # in the attempt's folder: how many trainings have ended, and at which step
_ended_here: dict[str, str] = {}  # by that folder. Another node may not see the leader's file yet


def earlier_trainings(folder: str) -> tuple[int, int]:
    """How many have ended, and their steps in all."""
    ended = _ended_here.get(folder)
    try:
        if ended is None:
            with open(os.path.join(folder, _FILE)) as file:
                ended = file.read()
    except FileNotFoundError:
        debug("This is the attempt's first training.")
        return 0, 0
    count, steps = map(int, ended.split() or (1, 0))
    return count, steps


def note_training(folder: str, count: int, steps: int, leader: bool) -> None:
    _ended_here[folder] = f"{count} {steps}"
    if leader:
        with open(os.path.join(folder, _FILE), "w") as file:
            file.write(_ended_here[folder])
