"""What the agents have reported of one attempt."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

from campaign.base import clock
from campaign.node.messages import ExitMessage, NoticeMessage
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


class AttemptReports:
    """The heartbeat server's thread only adds to this, and the main thread reads it."""

    def __init__(self, attempt_id: str) -> None:
        self.attempt_id = attempt_id
        self.ranks_started = 0
        self.exits: list[RankExit] = []  # in the order in which they came
        self.beats: dict[str, Beat] = {}  # each host's latest
        self.traceback_at: dict[int, float] = {}  # when each rank last printed one
        self.cold_starts: collections.deque[ColdStart] = collections.deque()
        self.save_stalls: collections.deque[float] = collections.deque()  # seconds, one for each save
        self.joined_late: set[str] = set()  # hosts whose agent connected in the middle of the attempt
        self._stderr_kept = 0

    def add_exit(self, host: str, message: ExitMessage) -> None:
        stderr_tail = str(message["stderr"]) if self._stderr_kept < _MOST_STDERR else ""
        self._stderr_kept += len(stderr_tail)
        self.exits.append(RankExit(host, int(message["rank"]), int(message["status"]), stderr_tail))

    def add_notice(self, host: str, message: NoticeMessage) -> None:
        if "cold" in message:
            self.cold_starts.append(ColdStart(host, str(message["cold"]), bool(message["lasting"])))
        elif message.get("complained"):
            self.traceback_at[int(message["rank"])] = clock.monotonic()
