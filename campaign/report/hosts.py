"""What is held against each host, fit for a support ticket."""

import time

from campaign.base.disk import Record
from campaign.journal.state import State
from campaign.policy.hosts import excluded_hosts, judge_hosts

_SHOWN = ("time", "verdict", "reason", "evidence", "stage", "job", "attempt", "by")


def describe_hosts(state: State) -> Record:
    records = judge_hosts(state.history, state.orders, time.time())
    return {
        "excluded": sorted(excluded_hosts(records)),
        "hosts": {
            host: {
                "excluded": record.excluded,
                "until": record.until,
                "suspicion": round(record.suspicion, 3),
                "incidents": [{key: incident.get(key) for key in _SHOWN} for incident in record.incidents],
            }
            for host, record in records.items()
        },
    }
