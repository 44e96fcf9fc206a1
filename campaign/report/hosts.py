"""Describes each suspect or excluded host as JSON, with the incidents and log lines behind that."""

from campaign.base import clock
from campaign.base.disk import Record
from campaign.journal.events import HostIncident
from campaign.journal.state import State
from campaign.policy.hosts import judge_hosts

_SHOWN = ("time", "verdict", "reason", "evidence", "stage", "job", "attempt", "by")


def _describe(incident: HostIncident) -> Record:
    shown = {key: getattr(incident, key) for key in _SHOWN}
    return shown | {"evidence": list(incident.evidence), "stage": incident.stage or None}


def describe_hosts(state: State) -> Record:
    records = judge_hosts(state.snapshot, clock.now())
    return {
        "excluded": sorted(host for host, record in records.items() if record.excluded),
        "hosts": {
            host: {
                "excluded": record.excluded,
                "until": record.until,
                "suspicion": round(record.suspicion, 3),
                "incidents": [_describe(incident) for incident in record.incidents],
            }
            for host, record in records.items()
        },
    }
