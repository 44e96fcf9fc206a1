"""Which hosts are excluded or suspect, and which of an allocation's hosts train."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from campaign.journal.commands import OperatorCommands
from campaign.journal.event_log import Event
from campaign.journal.history import AttemptRecord, History
from campaign.policy.watchdog import false_alarms

STRIKE_HALF_LIFE = 24 * 3600  # seconds of healthy running
EXCLUDING_SUSPICION = 2.5  # three strikes, even if they have faded a little


@dataclass(frozen=True)
class HostRecord:
    host: str
    excluded: bool
    until: float | None  # when the exclusion lapses
    suspicion: float
    incidents: tuple[Event, ...]  # since it was last cleared, oldest first


def judge_hosts(history: History, orders: OperatorCommands, now: float) -> dict[str, HostRecord]:
    """Hosts with anything against them, the most recently accused first."""
    stages = list(history.stages.items())
    withdrawn = {(name, number) for name, stage in stages for number in false_alarms(stage.attempts)}
    incidents = {
        host: [
            event
            for event in events
            if event["order"] >= orders.number("clear", host)
            and (event["verdict"] == "slow" or (event["stage"], event.get("attempt")) not in withdrawn)
        ]
        for host, events in list(history.accusations.items())
    }
    for host, order in orders.exclusions().items():
        incidents.setdefault(host, []).append({"verdict": "exclude", "evidence": [], **order})
    healthy: defaultdict[str, list[AttemptRecord]] = defaultdict(list)
    struck = {host for host, events in incidents.items() if any(event.get("weight") for event in events)}
    for attempt in (attempt for _, stage in stages for attempt in stage.attempts if struck):
        for host in struck.intersection(attempt.hosts).difference(attempt.blame):
            healthy[host].append(attempt)
    records = [_judge(host, events, healthy[host], now) for host, events in incidents.items() if events]
    records.sort(key=lambda record: -record.incidents[-1]["time"])
    return {record.host: record for record in records}


def _judge(host: str, incidents: list[Event], healthy: list[AttemptRecord], now: float) -> HostRecord:
    incidents = sorted(incidents, key=lambda event: event["time"])
    ends = [event.get("until") for event in incidents if event["verdict"] == "exclude"]
    holding = [end for end in ends if end is None or end > now]
    suspicion = 0.0
    for event in incidents:
        served = sum(run.ended - run.started for run in healthy if run.ended and run.started >= event["time"])
        suspicion += event.get("weight", 0) * 0.5 ** (served / STRIKE_HALF_LIFE)
    until = None if None in holding else max(filter(None, holding), default=None)
    return HostRecord(host, bool(holding), until, suspicion, tuple(incidents))


def excluded_hosts(records: Mapping[str, HostRecord]) -> tuple[str, ...]:
    return tuple(host for host, record in records.items() if record.excluded)


def is_the_probes_fault(statuses: Collection[int], has_passed_before: bool) -> bool:
    """For a user's probe that has failed wherever it ran. A shell gives 126 or 127 if it cannot run it."""
    return not has_passed_before or set(statuses) <= {126, 127}


def split_hosts(
    usable: Sequence[str],
    wanted: int,
    suspicion: Mapping[str, float],
    active: Collection[str] = (),
    benched: Collection[str] = (),
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The hosts that train next, in the allocation's order, and the spares, most trusted first.

    Hosts that were `active` stay so, unless they are `benched`.
    """
    staying, benched = set(active), set(benched)
    ranked = sorted(usable, key=lambda host: (host in benched, host not in staying, suspicion.get(host, 0)))
    chosen = set(ranked[:wanted])
    spares = sorted(ranked[wanted:], key=lambda host: suspicion.get(host, 0))
    return tuple(host for host in usable if host in chosen), tuple(spares)
