"""Decides why an attempt failed, from its log, its ranks' exits and the nodes' heartbeats.

The log alone is read in `campaign.logs`. This module adds what only a live run knows.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from campaign.base.diagnosis import NOT_FINISHED, Cause, Diagnosis, Scope
from campaign.logs.aborts import closing_complaint
from campaign.logs.findings import quote
from campaign.logs.reader import LogReader
from campaign.policy.hang_attribution import RankState, holding_up
from campaign.spec.stage import Signature

# The signals that point at a rank's host. SIGSEGV and SIGTERM mostly follow from a bug or a teardown.
_HOST_SIGNALS = (signal.SIGKILL, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
# The log's causes that exits and heartbeats may overrule.
_INCONCLUSIVE = (Cause.NONE, Cause.UNEXPLAINED, Cause.LONE_RANK)
_KNOWN_SIGNALS = frozenset(signal.Signals)
_MAX_READ = 200  # ranks whose stderr is read; a hundred thousand can fail at once


@dataclass(frozen=True, slots=True)
class RankExit:
    """How one launched process ended."""

    host: str
    rank: int
    status: int  # negative for a signal
    stderr: str = ""  # its last few kilobytes

    @property
    def signal(self) -> int | None:
        """A shell reports its command's signal as 128 and the number."""
        return -self.status if self.status < 0 else self.status - 128 if 128 < self.status < 160 else None

    @property
    def failed(self) -> bool:
        return self.status not in (0, NOT_FINISHED)

    def __str__(self) -> str:
        if self.signal in _KNOWN_SIGNALS:
            return f"rank {self.rank} on {self.host} died from {signal.Signals(self.signal).name}"
        return f"rank {self.rank} on {self.host} exited with code {self.status}"


@dataclass(frozen=True)
class Observations:
    """What the supervisor knows when an attempt has failed."""

    hosts: Sequence[str]
    world: int  # processes launched
    log: Diagnosis  # from the log alone
    exits: Sequence[RankExit] = ()  # before the teardown, in the order in which they came
    ranks: Sequence[RankState] = ()
    silent: Sequence[str] = ()  # hosts whose heartbeats stopped
    isolated: bool = False  # the silence is better explained by the supervisor's own connection
    hang: str | None = None  # the watchdog's verdict
    wrapped: bool = False  # the launched processes start the real ranks themselves
    signatures: Sequence[Signature] = ()  # the user's


def diagnose(seen: Observations) -> Diagnosis:
    """Silent hosts come first, then a cause that the log names, then the order in which ranks died."""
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
    if log.cause not in _INCONCLUSIVE:
        return log
    failures = [ending for ending in seen.exits if ending.failed]
    if dead := _died_alone(failures, seen):
        if message := _abort_message(dead[0], seen):
            reason = f'The program aborted: {dead[0]}: "{message}"'
            return Diagnosis("software", Cause.SOFTWARE, reason, (), (message, *map(str, dead)), message)
        reason = f"Only {dead[0]}."
        return Diagnosis(
            "hardware", Cause.LONE_RANK, reason, (dead[0].host,), (*map(str, dead), *log.evidence)
        )
    if seen.hang or (failures and all(_read_stderr(each, seen).timed_out() for each in failures[:_MAX_READ])):
        return _hang(seen)
    if log.cause == Cause.LONE_RANK and (seen.wrapped or not failures):
        return log
    if log.cause == Cause.UNEXPLAINED and (log.scope in ("fabric", "hardware") or not failures):
        return log
    return _command_failed(failures, log)


def _command_failed(failures: Sequence[RankExit], log: Diagnosis) -> Diagnosis:
    """Nothing explains the failure, so quote the last line of the first rank that failed."""
    evidence = (*map(str, failures[:5]), *log.evidence)
    if not failures:
        return Diagnosis("software", Cause.UNEXPLAINED, "The launcher failed.", (), evidence)
    lines = failures[0].stderr.strip().splitlines()
    last_line = lines[-1].strip()[:200] if lines else ""
    said = f': "{last_line}"' if last_line else ""
    reason = f"The command failed: {failures[0]}{said}."
    return Diagnosis("software", Cause.UNEXPLAINED, reason, (), evidence, last_line)


def _read_stderr(ending: RankExit, seen: Observations) -> LogReader:
    reader = LogReader(signatures=seen.signatures)
    reader.feed(ending.stderr.encode(errors="replace") + b"\n")
    return reader


def _abort_message(ending: RankExit, seen: Observations) -> str:
    """What a rank that aborted said of it, if anything. With a message, the abort is the program's own."""
    if ending.signal != signal.SIGABRT:
        return ""
    found = _read_stderr(ending, seen).diagnose(-signal.SIGABRT)
    if found.scope != "software":  # it names a device or the fabric
        return ""
    if found.cause is Cause.SOFTWARE:
        return found.quote
    return quote(closing_complaint(ending.stderr.splitlines()) or "")


def _is_victim(ending: RankExit, seen: Observations) -> bool:
    """Whether the rank's own stderr complains of a peer or of the network."""
    reader = _read_stderr(ending, seen)
    return reader.timed_out() or reader.diagnose(1).scope == "fabric"


def _died_alone(failures: Sequence[RankExit], seen: Observations) -> list[RankExit]:
    """The ranks of one host that were killed or aborted, while all the others only followed."""
    killed_later = [ending for ending in failures[_MAX_READ:] if ending.signal == signal.SIGKILL]
    unprovoked = [
        ending
        for ending in (*failures[:_MAX_READ], *killed_later[:_MAX_READ])
        if not _is_victim(ending, seen)
    ]
    dead = [ending for ending in unprovoked if ending.signal in _HOST_SIGNALS]
    if not dead or unprovoked[0].signal not in _HOST_SIGNALS or len({ending.host for ending in dead}) > 1:
        return []
    if len(dead) == seen.world > 1 or (seen.wrapped and seen.world < len(seen.hosts)):
        return []
    return dead


def _hang(seen: Observations) -> Diagnosis:
    """Blame the ranks that the others were waiting for, if any stand out."""
    opening = seen.hang or "A collective timed out"
    culprits = holding_up(seen.ranks)
    if not culprits:
        scope: Scope = "software" if seen.world == 1 and len(seen.hosts) == 1 else "fabric"
        hint = ""
        if len(seen.hosts) > 1 and seen.ranks and all(rank.device == "untimed" for rank in seen.ranks):
            hint = " With TORCH_NCCL_ENABLE_TIMING=1 in the stage's `env`, a hung kernel can be found."
        return replace(
            seen.log,
            scope=scope,
            cause=Cause.UNEXPLAINED,
            blame=(),
            reason=f"{opening}, and no rank stands out.{hint}",
            quote="",
        )
    first = culprits[0]
    how = "has stopped responding" if first.stale else "is the one that the others wait for"
    if first.device == "queued":
        how = "has a device that does not get to the collective that the others have started"
    evidence = [
        f"rank {rank.rank} on {rank.host}: collectives {dict(rank.groups)}, "
        f"at {' < '.join(rank.stack[:3]) or '?'}"
        for rank in [*culprits[:5], *[rank for rank in seen.ranks if rank.waiting][:2]]
    ]
    blame = tuple(dict.fromkeys(rank.host for rank in culprits))
    reason = f"{opening}: rank {first.rank} on {first.host} {how}."
    return Diagnosis("hardware", Cause.LONE_RANK, reason, blame, (*evidence, *seen.log.evidence))
