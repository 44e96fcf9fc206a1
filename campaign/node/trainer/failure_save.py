"""A rank's side of the save on failure: it keeps its state readable, and writes it when the job orders so.

In each step a rank sends its own small state to a partner, and meets all others before its update. So once
any rank has begun an update, every rank has finished gradients and a partner with its state. After a
failure the job has the survivors hold still, lets those at the barrier catch up, and has them write.
"""

from __future__ import annotations

import atexit
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .link import OrderListener, debug, report, report_whole, say, this_host, warn
from .protocol import FailureOrder, HeldReport, NextUpdate, read_settings
from .rank_states import Changes, Parts, RankStates, kept_by
from .update_barrier import MOST_COST, UpdateBarrier
from .weight_watch import wait_for_device

ORDER_SECONDS = 30  # for which a rank that has failed waits for the job's first order
BARRIER_SECONDS = 20  # by default; a rank that skips its update may wait for this one in a collective
DRAIN_SECONDS = 5  # for the last step's state to reach the partner
TOPIC = "save on failure"  # of warnings


class WriteResult(NamedTuple):
    digest: str  # of all the weights and optimizer state that the rank holds, whichever of them it wrote
    listing: str  # what `commit` needs to know of its files


class FailureWriter(Protocol):
    """A framework's part. `own_state` is called on the training thread. None may be a collective."""

    @property
    def device(self) -> Any:
        """That the rank trains on."""

    def own_state(self, at_end: bool) -> Parts:
        """What a replica could not supply, or the next step changes before its update."""

    def check(self) -> None:
        """Raise if the weights cannot be read, or have changed since the last step's end."""

    def begin(self, step: int) -> str:
        """On one rank. Returns a hidden folder for all to write into."""

    def write(self, folder: str, step: int, share: tuple[int, int], states: dict[int, Parts]) -> WriteResult:
        """Write these ranks' own states, and the `share[0]`th of `share[1]` shares of this rank's tensors."""

    def commit(self, folder: str, step: int, listings: str) -> None:
        """On the rank that wrote rank 0's state. `listings` is a JSON file: `listings`, by rank."""


class Replication(NamedTuple):
    """Ranks with the same `shard` hold the same tensors, and there are `shards` different ones."""

    shard: str = ""
    shards: int = 1


class _Exchange(NamedTuple):
    turn: int
    at_end: bool
    changes: Changes


class FailureSaver:
    """Making one is collective, and so are `before_update` and `end_step`.

    One thread talks to the other ranks and one listens to the job, so that both work while training is
    stuck. `turned_off` is called on every rank if it stops by itself.
    """

    def __init__(
        self, writer: FailureWriter, replication: Replication, turned_off: Callable[[], None]
    ) -> None:
        self._writer, self._replication, self._turned_off = writer, replication, turned_off
        self._barrier = UpdateBarrier()
        self._rank, self._size = self._barrier.rank, self._barrier.size
        self._is_asked_for = read_settings().get("on_failure") == "always"
        self._changed = threading.Condition()  # guards all that follows
        self._own, self._kept = RankStates(), RankStates()
        self._turn = self._step = 0  # the last that has ended
        self._next: NextUpdate = "not begun"
        self._met = self._let_pass = 0  # turns
        self._verdict = (0.0, False)  # of the last meeting
        self._link_error: Exception | None = None
        self._held_until: float | None = None
        self._is_released = self._has_failed = self._closed = self._has_warned = False
        self._state_error: str | None = None  # why this rank's state could not be taken
        self._cost = self._last_cost = 0.0
        self._exchanges: queue.SimpleQueue[_Exchange | None] = queue.SimpleQueue()
        self._talker = threading.Thread(target=self._talk, name="update-barrier", daemon=True)
        self._talker.start()
        self._listener = OrderListener(self._rank, self._obey)
        atexit.register(self._at_exit)

    def before_update(self) -> None:
        """Call when the gradients are final, before anything changes the weights. Once in a step counts."""
        if self._closed or self._next != "not begun":
            return
        began = self._send_state(at_end=False)
        self._set_next("waiting")
        turn = self._turn + 1
        with self._changed:
            self._await_others(turn)
            if self._link_error and not self._may_pass(turn):
                self._await_job(self._link_error, until=lambda: self._let_pass == turn)
                if self._let_pass != turn:
                    raise self._link_error
            self._set_next("updating")
        self._cost = time.monotonic() - began
        if self._held_until is None:
            self._judge(*self._verdict)

    def end_step(self, step: int) -> None:
        """Call when all that belongs to `step` is done, where a checkpoint would be taken."""
        self.before_update()  # a step that was skipped has not met the others yet
        if self._closed:
            return
        began = self._send_state(at_end=True)
        with self._changed:
            self._turn, self._step = self._turn + 1, step
            self._set_next("not begun")
        self._last_cost = self._cost + time.monotonic() - began

    def fail(self, error: BaseException) -> None:
        """Training ends with `error`. Returns when the job has no more use for this rank, and closes."""
        if self._closed:
            return
        with self._changed:
            self._has_failed = True
            if self._next != "not begun":
                self._set_next("failed" if self._next == "updating" else "not begun")
            is_exit = isinstance(error, SystemExit) and error.code not in (None, 0)
            if isinstance(error, Exception) or is_exit:
                self._await_job(error, until=lambda: False)
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self._at_exit)
        self._listener.close()
        self._exchanges.put(None)
        self._talker.join(0 if self._has_failed else DRAIN_SECONDS)
        self._own, self._kept = RankStates(), RankStates()
        if not self._talker.is_alive() and not self._has_failed:
            try:
                self._barrier.close()
            except (ValueError, AssertionError) as error:
                debug(f"The script has destroyed the barrier's group: {error}")

    def _at_exit(self) -> None:
        if error := getattr(sys, "last_value", None):
            self.fail(error)
        self.close()

    def _await_others(self, turn: int) -> None:
        """With the lock held. Passing early is safe: no save is made without every rank's state."""
        patience = None if self._is_asked_for else BARRIER_SECONDS
        while not self._changed.wait_for(lambda: self._link_error or self._may_pass(turn), patience):
            if self._held_until is None:
                self._state_error = "the ranks do not update in the same steps"
                return

    def _may_pass(self, turn: int) -> bool:
        """The others may have turned it off at a meeting that this rank did not wait for."""
        is_free = self._met == turn or self._turns_off(*self._verdict)
        return self._let_pass == turn or (is_free and self._held_until is None)

    def _turns_off(self, share: float, any_gives_up: bool) -> bool:
        return any_gives_up or (share > MOST_COST and not self._is_asked_for)

    def _send_state(self, at_end: bool) -> float:
        """Returns when the work on it began. The wait for the device is the step's own."""
        began, parts = time.monotonic(), {}
        try:
            wait_for_device(self._writer.device)
            began, parts = time.monotonic(), self._writer.own_state(at_end)
        except Exception as error:
            debug(traceback.format_exc())
            self._state_error = self._state_error or _one_line(error)  # it may only be that a rank has died
        with self._changed:
            changes = self._own.changes_to(parts)
            self._own.add(self._turn + 1, at_end, changes)
        self._exchanges.put(_Exchange(self._turn + 1, at_end, changes))
        return began

    def _talk(self) -> None:
        try:
            while exchange := self._exchanges.get():
                theirs = self._barrier.exchange(exchange.changes)
                with self._changed:
                    self._kept.add(exchange.turn, exchange.at_end, theirs)
                    self._kept.updates_alike &= not exchange.at_end or theirs == exchange.changes
                    self._tell()
                if exchange.at_end:
                    self._barrier.ask_ahead()
                else:
                    verdict = self._barrier.meet(self._last_cost, self._state_error is not None)
                    with self._changed:
                        self._met, self._verdict = exchange.turn, verdict
                        self._changed.notify_all()
        except Exception as error:  # raised by the next update, unless the job lets that pass
            with self._changed:
                self._link_error = error
                self._changed.notify_all()

    def _judge(self, share: float, any_gives_up: bool) -> None:
        """Every rank has the same figures, and so does the same."""
        costly = f"it takes {share:.1%} of each step"
        if self._turns_off(share, any_gives_up):
            if self._rank == 0:
                error = self._state_error or "CAMPAIGN_LOG_LEVEL=debug shows why"
                say_off(f"a rank cannot take its state ({error})" if any_gives_up else costly)
            self.close()
            self._turned_off()
        elif share > MOST_COST and self._rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(TOPIC, f"`checkpoints.on_failure` stays on, but {costly}.")

    def _set_next(self, update: NextUpdate) -> None:
        with self._changed:
            self._next = update
            self._tell()

    def _await_job(self, error: BaseException, until: Callable[[], bool]) -> None:
        """With the lock held. The wait is bounded, since the job may be gone too."""
        if self._is_released:
            return
        report({"kind": "failed", "rank": self._rank, "host": this_host(), "error": _one_line(error)})
        first_order_by = time.monotonic() + ORDER_SECONDS
        while not self._is_released and not until():
            if (left := (self._held_until or first_order_by) - time.monotonic()) <= 0:
                self._is_released = True
            self._changed.wait(max(0, left))

    def _tell(self) -> None:
        """With the lock held: while the job holds the ranks, it hears of each change."""
        if self._held_until is None:
            return
        is_whole = not self._turn or bool(self._own.at_end(self._turn))
        held: HeldReport = {
            "kind": "held",
            "rank": self._rank,
            "size": self._size,
            "host": this_host(),
            "shard": self._replication.shard,
            "shards": self._replication.shards,
            "turn": self._turn if is_whole else self._turn - 1,
            "step": self._step,
            "next": self._next if is_whole else "failed",
            "keeps": kept_by(self._rank, self._size) if self._kept_state() else None,
        }
        report(held)

    def _kept_state(self) -> Parts | None:
        return self._kept.completed_by(self._own, self._turn)

    def _obey(self, order: FailureOrder) -> None:
        try:
            answer = self._carry_out(order)
        except Exception as error:
            debug(traceback.format_exc())
            report({"kind": "order-failed", "rank": self._rank, "why": _one_line(error)})
        else:
            if answer is not None:
                report_whole({"kind": "order-done", "rank": self._rank, "id": order["id"], "answer": answer})

    def _carry_out(self, order: FailureOrder) -> list[str] | None:
        writer, step = self._writer, self._step
        if order["do"] == "begin":
            return [writer.begin(step)]
        if order["do"] == "write":
            return list(self._write(order))
        if order["do"] == "commit":
            writer.commit(order["folder"], step, order["listings"])
            return []
        with self._changed:
            if order["do"] == "hold":
                self._held_until, self._is_released = time.monotonic() + order["seconds"], False
                self._tell()
            elif order["do"] == "pass":
                self._let_pass = order["turn"]
            elif order["do"] == "release":
                self._held_until, self._is_released = None, True
            self._changed.notify_all()
        return None

    def _write(self, order: FailureOrder) -> WriteResult:
        with self._changed:
            states = {self._rank: self._own.at_end(self._turn)}
            if order["for_partner"]:
                states[kept_by(self._rank, self._size)] = self._kept_state()
        self._writer.check()
        whole = {rank: parts for rank, parts in states.items() if parts}
        written = self._writer.write(order["folder"], self._step, (order["share"], order["of"]), whole)
        self._writer.check()
        if len(whole) < len(states) or self._turn != order["turn"] or self._next in ("updating", "failed"):
            raise RuntimeError("it has gone on training")
        return written


def say_off(why: str) -> None:
    """On rank 0. Only a user who has asked for it is notified."""
    text = f"Saving on failure is off, as {why}."
    if read_settings().get("on_failure") == "always":
        warn(TOPIC, text)
    else:
        say(text)


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]
