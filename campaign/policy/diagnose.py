"""One diagnosis from the log, the ranks' exits and the heartbeats."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from campaign.base.diagnosis import Cause, Diagnosis, Scope
from campaign.logs.reader import LogReader
from campaign.policy.hang_attribution import RankState, holding_up

NOT_FINISHED = 75

# Signals 11 and 15 are mostly fallout, so they blame nobody.
_ACCUSING = (signal.SIGKILL, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_VAGUE = (Cause.NONE, Cause.UNEXPLAINED, Cause.LONE_RANK)


@dataclass(frozen=True, slots=True)
class RankExit:
    host: str
    rank: int
    status: int  # negative for a signal
    stderr: str = ""

    @property
    def signal(self) -> int | None:
        """A shell reports its command's signal as 128 and the number."""
        return -self.status if self.status < 0 else self.status - 128 if 128 < self.status < 160 else None

    @property
    def failed(self) -> bool:
        return self.status not in (0, NOT_FINISHED)

    def __str__(self) -> str:
        how = f"died from {signal.Signals(self.signal).name}" if self.signal in _NAMED else ""
        return f"rank {self.rank} on {self.host} {how or f'exited with code {self.status}'}"


_NAMED = frozenset(signal.Signals)


@dataclass(frozen=True)
class Observations:
    hosts: Sequence[str]
    world: int  # processes launched
    log: Diagnosis
    exits: Sequence[RankExit] = ()  # before the teardown, in the order in which they came
    ranks: Sequence[RankState] = ()
    silent: Sequence[str] = ()
    isolated: bool = False  # the silence is better explained by the supervisor's own connection
    hang: str | None = None  # the watchdog's verdict
    wrapped: bool = False  # the launched processes start the real ranks themselves


def diagnose(seen: Observations) -> Diagnosis:
    """A recognised cause beats the order in which ranks died."""
    log = seen.log
    if log.cause == Cause.DIVERGED:
        return log
    if seen.silent and seen.isolated:
        return Diagnosis(
            "fabric", Cause.UNEXPLAINED, "Every other node fell silent at once, which blames nobody."
        )
    if seen.silent:
        reason = f"{', '.join(seen.silent)} stopped sending heartbeats."
        return Diagnosis("hardware", Cause.BAD_HOST, reason, tuple(seen.silent), (reason, *log.evidence))
    if log.cause not in _VAGUE:
        return log
    failures = [ending for ending in seen.exits if ending.failed]
    if dead := _died_alone(failures, seen):
        reason = f"Only {dead[0]}."
        return Diagnosis(
            "hardware", Cause.LONE_RANK, reason, (dead[0].host,), (*map(str, dead), *log.evidence)
        )
    if seen.hang or (failures and all(_timed_out(ending) for ending in failures)):
        return _hang(seen)
    if log.cause == Cause.LONE_RANK and (seen.wrapped or not failures):
        return log
    if log.cause == Cause.UNEXPLAINED and (log.scope in ("fabric", "hardware") or not failures):
        return log
    said = "".join(f': "{line[:200]}"' for ending in failures[:1] for line in _last_words(ending))
    reason = f"The command failed: {failures[0]}{said}." if failures else "The launcher failed."
    return Diagnosis("software", Cause.UNEXPLAINED, reason, (), (*map(str, failures[:5]), *log.evidence))


def _last_words(ending: RankExit) -> list[str]:
    return [line.strip() for line in ending.stderr.splitlines() if line.strip()][-1:]


def _is_victim(ending: RankExit) -> bool:
    """Its own last words complain of a peer or of the network."""
    reader = LogReader()
    reader.feed(ending.stderr.encode(errors="replace"))
    return _timed_out(ending) or reader.diagnose(1).scope == "fabric"


def _timed_out(ending: RankExit) -> bool:
    words = ("Timed out waiting", "collective operation timeout", "failed to pass monitoredBarrier")
    return any(phrase in ending.stderr for phrase in words)


def _died_alone(failures: Sequence[RankExit], seen: Observations) -> list[RankExit]:
    """The ranks of one host that were killed or aborted, while all the others only followed."""
    killed_later = [ending for ending in failures[200:] if ending.signal == signal.SIGKILL]
    unprovoked = [ending for ending in (*failures[:200], *killed_later[:200]) if not _is_victim(ending)]
    dead = [ending for ending in unprovoked if ending.signal in _ACCUSING]
    if not dead or unprovoked[0].signal not in _ACCUSING or len({ending.host for ending in dead}) > 1:
        return []
    if len(dead) == seen.world > 1 or (seen.wrapped and seen.world < len(seen.hosts)):
        return []
    return dead


def _hang(seen: Observations) -> Diagnosis:
    opening = seen.hang or "A collective timed out"
    culprits = holding_up(seen.ranks)
    if not culprits:
        scope: Scope = "software" if seen.world == 1 and len(seen.hosts) == 1 else "fabric"
        return replace(
            seen.log,
            scope=scope,
            cause=Cause.UNEXPLAINED,
            blame=(),
            reason=f"{opening}, and no rank stands out.",
        )
    first = culprits[0]
    how = "has stopped responding" if first.stale else "is the one that the others wait for"
    evidence = [
        f"rank {rank.rank} on {rank.host}: collectives {dict(rank.groups)}, "
        f"at {' < '.join(rank.stack[:3]) or '?'}"
        for rank in [*culprits[:5], *[rank for rank in seen.ranks if rank.waiting][:2]]
    ]
    blame = tuple(dict.fromkeys(rank.host for rank in culprits))
    reason = f"{opening}: rank {first.rank} on {first.host} {how}."
    return Diagnosis("hardware", Cause.LONE_RANK, reason, blame, (*evidence, *seen.log.evidence))
