"""Makes a save on failure one of the stage's ordered saves, for an adapter whose ranks are all replicas."""

from __future__ import annotations

import json
import os
import pickle
import uuid
from typing import Any, Protocol

from .failure_save import WriteResult
from .rank_states import Parts
from .saves import SaveFolders
from .stable_pickle import pickled
from .weight_watch import WeightWatch, own_stream

Values = dict[str, Any]


class Replica(Protocol):
    """An adapter's part. Its methods are those of `FailureWriter`, with values in place of bytes."""

    weights: dict[str, Any]  # those that are saved, by name

    def checkpoint_name(self, step: int) -> str: ...

    def own_state(self) -> Values: ...

    def check(self) -> None: ...

    def write(self, path: str, states: dict[int, Values]) -> tuple[str, Any]:
        """Write these ranks' states, and with rank 0's all else. Returns a digest, and a note for JSON."""

    def complete(self, path: str, notes: list[Any]) -> None:
        """On the rank that wrote rank 0's state, once all have written. Raise if anything is missing."""


class ReplicaWriter:
    """`failure_save.py` describes the methods. A framework's files cannot be written in shares."""

    def __init__(self, replica: Replica, folders: SaveFolders) -> None:
        self._replica, self._folders = replica, folders
        self._watch = WeightWatch(replica.weights.values())

    @property
    def device(self) -> Any:
        return next(iter(self._replica.weights.values())).device

    def own_state(self, at_end: bool) -> Parts:
        self._watch.take(at_end)
        return {name: pickled(value) for name, value in self._replica.own_state().items()}

    def check(self) -> None:
        self._watch.check()
        self._replica.check()

    def begin(self, step: int) -> str:
        """A new folder each time, since an ordered save of this step, or a first round, may still write."""
        path = self._folders.scratch(self._replica.checkpoint_name(step), f"-{uuid.uuid4().hex[:8]}")
        os.makedirs(path)
        return path

    def write(self, folder: str, step: int, share: tuple[int, int], states: dict[int, Parts]) -> WriteResult:
        values = {
            rank: {name: pickle.loads(part) for name, part in parts.items()} for rank, parts in states.items()
        }
        with own_stream(self.device):
            digest, note = self._replica.write(folder, values)
        return WriteResult(digest, json.dumps(note))

    def commit(self, folder: str, step: int, listings: str) -> None:
        with open(listings, encoding="utf-8") as file:
            notes = [json.loads(note) for note in json.load(file)["listings"].values()]
        self._replica.complete(folder, notes)
        self._folders.commit(folder)
