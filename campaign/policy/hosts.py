"""Which hosts are excluded now, and how suspect the others are, from the incidents on record.

`recovery.py` and `mass_failure.py` decide when an incident is recorded.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from campaign.journal.events import HostIncident
from campaign.journal.history import AttemptRecord
from campaign.journal.snapshot import Snapshot
from campaign.policy.watchdog import false_alarms

STRIKE_HALF_LIFE = 24 * 3600  # seconds of healthy running
EXCLUDING_SUSPICION = 2.5  # three strikes, even if they have faded a little


@dataclass(frozen=True)
class HostRecord:
    host: str
    excluded: bool
    until: float | None  # when the exclusion lapses
    suspicion: float
    incidents: tuple[HostIncident, ...]  # since it was last cleared, oldest first


def faded(suspicion: float, healthy_seconds: float) -> float:
    """What is left of it after the host has trained for so long without blame."""
    return float(suspicion * 0.5 ** (healthy_seconds / STRIKE_HALF_LIFE))


def judge_hosts(snapshot: Snapshot, now: float) -> dict[str, HostRecord]:
    """Hosts with anything against them, the most recently accused first."""
    incidents = _standing_incidents(snapshot)
    struck = {host for host, events in incidents.items() if any(event.weight for event in events)}
    healthy: defaultdict[str, list[AttemptRecord]] = defaultdict(list)
    for stage in snapshot.history.stages.values() if struck else ():
        for attempt in stage.attempts:
            for host in struck.intersection(attempt.hosts).difference(attempt.blame):
                healthy[host].append(attempt)
    records = [_judge(host, events, healthy[host], now) for host, events in incidents.items() if events]
    records.sort(key=lambda record: -record.incidents[-1].time)
    return {record.host: record for record in records}


def excluded_hosts(snapshot: Snapshot, now: float) -> tuple[str, ...]:
    return tuple(host for host, record in judge_hosts(snapshot, now).items() if record.excluded)


def _standing_incidents(snapshot: Snapshot) -> dict[str, list[HostIncident]]:
    """Without those that a person has cleared or an attempt has disproved; with exclusions by hand."""
    history, commands = snapshot.history, snapshot.commands
    withdrawn = {(name, n) for name, stage in history.stages.items() for n in false_alarms(stage.attempts)}
    incidents = {
        host: [
            event
            for event in events
            if event.last_command >= commands.number("clear", host)
            and (event.verdict == "slow" or (event.stage, event.attempt) not in withdrawn)
        ]
        for host, events in history.host_incidents.items()
    }
    for host, given in commands.exclusions().items():
        by_hand = HostIncident(
            host=host, verdict="exclude", reason=given.reason, until=given.until, by=given.by, time=given.time
        )
        incidents.setdefault(host, []).append(by_hand)
    return incidents


def _judge(host: str, incidents: list[HostIncident], healthy: list[AttemptRecord], now: float) -> HostRecord:
    incidents = sorted(incidents, key=lambda event: event.time)
    ends = [event.until for event in incidents if event.verdict == "exclude"]
    holding = [end for end in ends if end is None or end > now]
    suspicion = 0.0
    for event in incidents:
        served = sum(run.ended - run.started for run in healthy if run.ended and run.started >= event.time)
        suspicion += faded(event.weight, served)
    until = None if None in holding else max(filter(None, holding), default=None)
    return HostRecord(host, bool(holding), until, suspicion, tuple(incidents))


def is_the_probes_fault(statuses: Collection[int], has_passed_before: bool) -> bool:
    """For a user's probe that has failed wherever it ran. A shell gives 126 or 127 if it cannot run it."""
    return not has_passed_before or set(statuses) <= {126, 127}
