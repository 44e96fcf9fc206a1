"""What the agents have reported of one attempt."""

import collections
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base import clock
from campaign.node.messages import BeatMessage, ExitMessage, HiddenStatus, NoticeMessage
from campaign.node.trainer.protocol import TrainerReport
from campaign.policy.diagnose import RankExit

_MOST_STDERR = 8 << 20  # characters that are kept of one attempt; a hundred thousand ranks can fail at once


class Beat(NamedTuple):
    """One host's progress."""

    collectives: int
    counting: int  # ranks that count them
    waited: float  # the least share of time that one of those spent in them


@dataclass(frozen=True)
class ColdStart:
    """A rank could not be forked from its node's warm parent."""

    host: str
    reason: str
    lasting: bool  # no later rank can be either


@dataclass(frozen=True)
class HiddenFailure:
    """A rank's trainer was killed or failed, but the wrapper around it, such as `| tee`, exited with 0."""

    host: str
    rank: int
    program: str  # the name of a Python script or module; empty for any other program
    # Its exit code, which may be 75; negative for a signal. None if all that is known is that a Python
    # ended without running its exit handlers: it was killed, or native code in it called `exit`.
    status: int | None

    @classmethod
    def of(cls, host: str, rank: int, hidden: HiddenStatus) -> "HiddenFailure":
        return cls(
            host, rank, str(hidden["program"]), None if hidden["status"] is None else int(hidden["status"])
        )

    def __str__(self) -> str:
        if self.status is None:
            how = "was killed"
        elif -self.status in tuple(signal.Signals):
            how = f"died from {signal.Signals(-self.status).name}"
        else:
            how = f"exited with code {self.status}"
        return f"{self.program or 'a program'} of rank {self.rank} on {self.host} {how}"


class AttemptReports:
    """The heartbeat server's thread only adds to this, and the main thread reads it."""

    def __init__(self, attempt_id: str) -> None:
        self.attempt_id = attempt_id
        self.ranks_started = 0
        self.exits: list[RankExit] = []  # in the order in which they came
        self.hidden: dict[int, HiddenFailure] = {}  # by rank
        self.exiting: dict[int, str] = {}  # ranks that ended on their way out, each with its program
        self.exiting_now: dict[str, dict[int, str]] = {}  # for each host, the same of ranks that still run
        self.beats: dict[str, Beat] = {}  # each host's latest
        self.traceback_at: dict[int, float] = {}  # when each rank last printed one
        self.cold_starts: collections.deque[ColdStart] = collections.deque()
        self.take_trainer_report: Callable[[TrainerReport], None] = lambda report: None
        self.joined_late: set[str] = set()  # hosts whose agent connected in the middle of the attempt
        self._stderr_kept = 0

    def add_beat(self, host: str, message: BeatMessage) -> None:
        if counting := int(message["counting"]):
            self.beats[host] = Beat(int(message["collectives"]), counting, float(message["waited"] or 0))
        if "exiting" in message:
            self.exiting_now[host] = {int(rank): str(name) for rank, name in message["exiting"].items()}
        else:
            self.exiting_now.pop(host, None)

    def add_exit(self, host: str, message: ExitMessage) -> None:
        stderr_tail = str(message["stderr"]) if self._stderr_kept < _MOST_STDERR else ""
        self._stderr_kept += len(stderr_tail)
        rank = int(message["rank"])
        if "hidden" in message:
            self.hidden[rank] = HiddenFailure.of(host, rank, message["hidden"])
        if "exiting" in message:
            self.exiting[rank] = str(message["exiting"])
        self.exits.append(RankExit(host, rank, int(message["status"]), stderr_tail))

    def add_notice(self, host: str, message: NoticeMessage) -> None:
        if "cold" in message:
            self.cold_starts.append(ColdStart(host, str(message["cold"]), bool(message["lasting"])))
        elif message.get("complained"):
            self.traceback_at[int(message["rank"])] = clock.monotonic()
