"""The messages of each step that make a save on failure possible, and what they cost."""

from __future__ import annotations

import collections
import datetime
import pickle
import statistics
import struct
import sys
import time
from typing import Any

from .rank_states import Changes, kept_by, partner_of
from .side_group import new_side_group, parent_of, subtrees_of

MOST_COST = 0.01  # of a step
FEWEST_STEPS, MOST_STEPS = 20, 101  # over which the cost is judged
_TIMEOUT = datetime.timedelta(days=7)  # a partner may be in a long evaluation, and the job catches hangs
_STATE, _REST, _BARRIER = range(3)  # tags
_STATE_BYTES = 16 << 10  # of a state's first message, which mostly holds all of it
_LENGTH, _FIGURES = struct.Struct("<Q"), struct.Struct("<d?")


class _Inbox:
    """Messages of one size from one rank.

    gloo sends only once the receiver has asked, so asking ahead saves the sender a round trip.
    """

    def __init__(self, group: Any, source: int, tag: int, size: int) -> None:
        self._content = bytearray(size)
        self._arguments = _as_tensor(self._content), source, group, tag
        self._work: Any = None

    def ask(self) -> None:
        self._work = self._work or sys.modules["torch.distributed"].irecv(*self._arguments)

    def take(self) -> bytes:
        self.ask()
        work, self._work = self._work, None
        work.wait()
        return bytes(self._content)


class UpdateBarrier:
    """Every call but `close` is collective, and blocks. A rank holds at most log2(N) + 2 connections."""

    def __init__(self) -> None:
        self._dist: Any = sys.modules["torch.distributed"]
        rank, size = self.rank, self.size = self._dist.get_rank(), self._dist.get_world_size()
        group = self._group = new_side_group(_TIMEOUT)
        self._children = [ranks.start for ranks in subtrees_of(rank, size)]
        self._states = _Inbox(group, kept_by(rank, size), _STATE, _STATE_BYTES)
        self._from_children = [_Inbox(group, child, _BARRIER, _FIGURES.size) for child in self._children]
        self._from_parent = [_Inbox(group, parent_of(rank), _BARRIER, _FIGURES.size)] if rank else []
        self._meter = CostMeter()

    def exchange(self, changes: Changes) -> Changes:
        """Send these to the partner, and return those of the rank whose state this one keeps."""
        partner, packed = partner_of(self.rank, self.size), pickle.dumps(changes)
        whole = _LENGTH.pack(len(packed)) + packed
        sends = [self._send(whole[:_STATE_BYTES].ljust(_STATE_BYTES), partner, _STATE)]
        if len(whole) > _STATE_BYTES:
            sends.append(self._send(whole[_STATE_BYTES:], partner, _REST))
        received = self._states.take()
        if (rest := _LENGTH.size + _LENGTH.unpack_from(received)[0] - _STATE_BYTES) > 0:
            received += _Inbox(self._group, kept_by(self.rank, self.size), _REST, rest).take()
        for send in sends:
            send.wait()
        theirs: Changes = pickle.loads(received[_LENGTH.size :])
        return theirs

    def meet(self, last_cost: float, gives_up: bool) -> tuple[float, bool]:
        """Returns once all have come: the share of a step that all this takes, and whether a rank gives up.

        The least of the ranks' costs is the true one. The others also waited for the slowest rank, as they
        would have in their next collective.
        """
        for inbox in self._from_children:
            cost, other_gives_up = _FIGURES.unpack(inbox.take())
            last_cost, gives_up = min(last_cost, cost), gives_up or other_gives_up
        figure = last_cost if self.rank else self._meter.add(last_cost, time.monotonic())
        message = _FIGURES.pack(figure, gives_up)
        for inbox in self._from_parent:
            self._send(message, parent_of(self.rank), _BARRIER).wait()
            message = inbox.take()
        for child in reversed(self._children):
            self._send(message, child, _BARRIER).wait()
        share, any_gives_up = _FIGURES.unpack(message)
        return share, any_gives_up

    def ask_ahead(self) -> None:
        """For the next step's messages. Call it at a step's end, when nobody waits for this rank."""
        for inbox in (self._states, *self._from_children, *self._from_parent):
            inbox.ask()

    def _send(self, content: bytes, rank: int, tag: int) -> Any:
        return self._dist.isend(_as_tensor(bytearray(content)), rank, self._group, tag)

    def close(self) -> None:
        if self._dist.is_initialized():
            self._dist.destroy_process_group(self._group)


def _as_tensor(content: bytearray) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(content, dtype=torch.uint8)


class CostMeter:
    """The median over recent steps, so that neither a save nor a busy moment decides."""

    def __init__(self) -> None:
        self._shares: collections.deque[float] = collections.deque(maxlen=MOST_STEPS)
        self._last: float | None = None

    def add(self, cost: float, now: float) -> float:
        """Take the cost of the step that ends `now`. Returns the usual share, or 0 if too few are known."""
        if self._last is not None and now > self._last:
            self._shares.append(cost / (now - self._last))
        self._last = now
        return statistics.median(self._shares) if len(self._shares) >= FEWEST_STEPS else 0.0
