"""What to do after an attempt has failed: relaunch, swap or exclude a host, hand over, or stop.

A host is excluded when a failure singles it out (`_replace_hosts`), or at its third strike (`_strike`).
Hosts that fail a node check, or fail together, are judged in `mass_failure.py`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.journal.history import AttemptRecord
from campaign.policy.hosts import EXCLUDING_SUSPICION
from campaign.policy.mass_failure import MOST_EXCLUDED_AT_ONCE, fail_together
from campaign.policy.watchdog import UNRELATED_AFTER
from campaign.spec.stage import Limits

Action = Literal["finish", "relaunch", "swap", "rollback", "handover", "stop"]

LONGEST_BACKOFF = 60
STORAGE_BACKOFF = 5  # times the usual backoff
UNLUCKY_NODES = 256  # from this size on, several failures in a row during start-up can be chance

_SOFTWARE = (Cause.SOFTWARE, Cause.DIVERGED, Cause.BAD_CHECKPOINT)


@dataclass(frozen=True)
class Situation:
    """`attempts` are those since a person last continued the stage; the last is the one that just ended."""

    attempts: Sequence[AttemptRecord]
    spares: Sequence[str] = ()  # most trusted first
    fewest_nodes: int = 1
    suspicion: Mapping[str, float] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    can_fall_back: bool = False  # to a checkpoint before the one that it resumed from

    @property
    def active(self) -> tuple[str, ...]:
        return self.attempts[-1].hosts

    @property
    def without_progress(self) -> list[AttemptRecord]:
        """The failed attempts since the last one that made progress."""
        start = max((place + 1 for place, old in enumerate(self.attempts) if old.progressed), default=0)
        return [attempt for attempt in self.attempts[start:] if attempt.counts]


@dataclass(frozen=True)
class Decision:
    """What the job does next, and to which hosts."""

    action: Action
    reason: str
    exclude: tuple[str, ...] = ()
    strike: tuple[str, ...] = ()
    bench: tuple[str, ...] = ()  # swapped out, but kept as spares
    fall_back: bool = False
    delay: float = 0


def attempts_exhausted(situation: Situation) -> str | None:
    """Why no further attempt may be made, if a retry limit is reached."""
    count = len(situation.without_progress)
    return f"{count} attempts in a row made no progress" if count >= situation.limits.attempts else None


def decide(diagnosis: Diagnosis, situation: Situation) -> Decision:
    """The remedy for the cause, unless a retry limit is reached. Relaunches that gain nothing back off."""
    decision = _action_for(diagnosis, situation)
    without_progress = len(situation.without_progress)
    if decision.action == "stop":
        return decision
    if why := attempts_exhausted(situation):
        return replace(decision, action="stop", reason=why)
    last = situation.attempts[-1]
    has_advanced = (last.failure_save_step or 0) > (last.resumed_from or 0)
    if decision.action != "relaunch" or decision.fall_back or not without_progress or has_advanced:
        return decision
    patience = STORAGE_BACKOFF if diagnosis.cause in (Cause.STORAGE, Cause.QUOTA) else 1
    return replace(decision, delay=patience * min(LONGEST_BACKOFF, 2 ** (without_progress - 1) / 2))


def _action_for(diagnosis: Diagnosis, situation: Situation) -> Decision:
    cause = diagnosis.cause
    if cause == Cause.BAD_HOST:
        return _replace_hosts(diagnosis.blame, situation)
    if cause in (Cause.WALLTIME, Cause.PREEMPTED):
        return Decision("handover", "the successor takes over")
    if cause == Cause.QUOTA:
        again = situation.without_progress and any(
            old.cause == Cause.QUOTA for old in situation.attempts[-2:-1]
        )
        if diagnosis.disk_full and not again:
            return Decision("relaunch", "a disk that is shared may have room again")
        return Decision("stop", "retrying cannot free space")
    if cause == Cause.STORAGE:
        return Decision("relaunch", "storage errors often pass")
    if cause in _SOFTWARE:
        repeats = sum(attempt.cause in _SOFTWARE for attempt in situation.without_progress)
        if repeats >= situation.limits.repeats:
            return Decision("stop", f"{repeats} attempts failed in software without progress")
        may_fall_back = cause == Cause.BAD_CHECKPOINT and situation.can_fall_back
        if may_fall_back and _is_bad_for_certain(diagnosis, situation):
            return Decision("relaunch", "the checkpoint before that one is tried", fall_back=True)
        return Decision("relaunch", "no host is at fault")
    if cause == Cause.LONE_RANK:
        return _strike(diagnosis.blame, situation)
    if cause == Cause.UNEXPLAINED:
        return _swap_blindly(situation)
    return Decision("relaunch", "it has more to do")


def _is_bad_for_certain(diagnosis: Diagnosis, situation: Situation) -> bool:
    """A checkpoint that matches its checksums has to fail twice, and be the first that does."""
    failed = [old.resumed_from for old in situation.without_progress if old.cause == Cause.BAD_CHECKPOINT]
    return diagnosis.proven_damage or (len(failed) > 1 and len(set(failed)) == 1)


def _replace_hosts(bad: tuple[str, ...], situation: Situation) -> Decision:
    if fail_together(bad) and not _stayed_bad(bad, situation):
        action: Action = "swap" if set(situation.spares).difference(bad) else "relaunch"
        return Decision(action, "several hosts failed together, so they are checked again", bench=bad)
    left = len(set(situation.active).union(situation.spares).difference(bad))
    if left < situation.fewest_nodes:
        return Decision("handover", "no spare is left, so the successor runs without the bad hosts", bad)
    if not set(situation.spares).difference(bad):
        return Decision("relaunch", f"no spare is left, so it goes on with {left} nodes", bad)
    return Decision("swap", "a spare takes its place", bad)


def _stayed_bad(hosts: tuple[str, ...], situation: Situation) -> bool:
    """Whether the attempt before failed on the same few hosts, and the others were well in both."""
    *earlier, last = situation.attempts
    again = bool(earlier) and not last.progressed and set(earlier[-1].blame).issuperset(hosts)
    return again and len(hosts) <= MOST_EXCLUDED_AT_ONCE and len(hosts) < len(last.hosts)


def _same_step(situation: Situation) -> list[AttemptRecord]:
    """The latest attempts without progress that all failed at one step, if there are enough to matter."""
    failed = [attempt for attempt in situation.without_progress if attempt.cause != Cause.BAD_HOST]
    has_trained = any(attempt.step is not None for attempt in situation.attempts)
    if failed and failed[-1].step is None and has_trained and len(situation.active) >= UNLUCKY_NODES:
        return []
    differing = (place + 1 for place, old in enumerate(failed) if old.step != failed[-1].step)
    run = failed[max(differing, default=0) :]
    return run if len(run) >= situation.limits.repeats else []


def _stop_at_same_step(run: list[AttemptRecord]) -> Decision:
    where = "before its first logged step" if run[-1].step is None else f"at step {run[-1].step}"
    return Decision("stop", f"{len(run)} attempts failed {where} without progress")


def _strike(culprits: tuple[str, ...], situation: Situation) -> Decision:
    """A rank that dies or hangs alone may be its host's fault, so the host gets a strike and sits out."""
    scores = {host: situation.suspicion.get(host, 0) + 1 for host in culprits}
    trusted = [host for host in situation.spares if situation.suspicion.get(host, 0) < min(scores.values())]
    replaceable = len(trusted) >= len(culprits)
    if run := _same_step(situation):
        if len({attempt.blame for attempt in run}) >= situation.limits.repeats:
            return _stop_at_same_step(run)  # on any host, so no host's fault
        if not situation.spares:
            return replace(_stop_at_same_step(run), strike=culprits)
    if not replaceable:
        return Decision("relaunch", "there is no better node to swap in", strike=culprits)
    struck_out = tuple(host for host in culprits if scores[host] >= EXCLUDING_SUSPICION)
    out = () if fail_together(struck_out) else struck_out
    reason = "it has failed repeatedly, and a spare takes its place" if out else "a spare takes its place"
    return Decision("swap", reason, exclude=out, strike=culprits, bench=culprits)


def _unexplained_run(attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """The latest attempts that all failed naming nobody, newest first."""
    run = []
    for attempt in reversed(attempts):
        if attempt.cause != Cause.UNEXPLAINED:
            break
        run.append(attempt)
        if (attempt.ended or attempt.started) - attempt.started > UNRELATED_AFTER:
            break
    return run


def _swap_blindly(situation: Situation) -> Decision:
    """A host that sat out one of the crashes is cleared, and comes back as a spare."""
    run = _unexplained_run(situation.attempts)
    always_there = set(situation.active).intersection(*(attempt.hosts for attempt in run))
    suspects = [host for host in situation.active if host in always_there]
    suspects.sort(key=lambda host: -situation.suspicion.get(host, 0))
    spares = len(situation.spares)
    rounds_left = situation.limits.attempts - len(situation.without_progress)
    searchable = bool(suspects and spares) and math.ceil(len(suspects) / spares) <= rounds_left
    if (repeated := _same_step(situation)) and not searchable:
        return _stop_at_same_step(repeated)
    if len(run) < 2 or not suspects or not spares:
        return Decision("relaunch", "nothing points to a host")
    return Decision(
        "swap", "it recurs and names nobody, so other hosts are tried", bench=tuple(suspects[:spares])
    )


def implicated_by_recovery(attempts: Sequence[AttemptRecord]) -> tuple[str, ...]:
    """The hosts whose blind removal let the last attempt make progress, after none had."""
    *earlier, last = attempts
    run = _unexplained_run(earlier)
    if not last.progressed or len(run) < 2 or run[0].action != "swap" or last.cause == Cause.UNEXPLAINED:
        return ()
    return tuple(sorted(set(run[0].hosts).intersection(*(old.hosts for old in run)).difference(last.hosts)))
