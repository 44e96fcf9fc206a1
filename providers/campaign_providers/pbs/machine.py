"""How many hosts the machine has, and which are out of service.

pbsnodes makes the server describe every node, which is slow with thousands. So the answer is kept in a file
that a campaign's jobs share, for longer the larger the machine. Under 100 hosts it is not kept.
"""

import json
import logging
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from campaign_providers.commands import run
from campaign_providers.jobs import SchedulerError
from campaign_providers.pbs import replies
from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)

_FILE = "pbs-hosts.json"
_FORMAT = 1
# For each full hundred of hosts. With 10,000, they are counted once a day and checked every eight minutes.
_COUNT_SECONDS = 900
_CHECK_SECONDS = 5


@dataclass(frozen=True)
class HostCount:
    """What pbsnodes has said, and when."""

    total: int
    out_of_service: frozenset[str]  # short names, in lower case
    counted: float = 0  # when all were listed
    checked: float = 0  # when those out of service were

    @property
    def in_service(self) -> int:
        return max(0, self.total - len(self.out_of_service))

    @property
    def is_in_maintenance(self) -> bool:
        """With most hosts away, what is left says nothing of the size that a job can have."""
        return 2 * self.in_service < self.total


def count_hosts(folder: Path, env: Mapping[str, str]) -> HostCount | None:
    """None if pbsnodes does not say, and never has."""
    known, now = _read(folder / _FILE), time.time()
    with tolerating(log, "count the hosts in service", SchedulerError):
        hundreds = known.total // 100 if known else 0
        if known is None or abs(now - known.counted) >= hundreds * _COUNT_SECONDS:
            hosts = replies.parse_hosts(run(["pbsnodes", "-a", "-F", "json"], env).out)
            if not hosts:
                return known
            away = frozenset(host for host, in_service in hosts.items() if not in_service)
            known = HostCount(len(hosts), away, now, now)
        elif abs(now - known.checked) >= hundreds * _CHECK_SECONDS:
            reply = run(["pbsnodes", "-l"], env)
            if reply.code:
                return known
            known = replace(known, out_of_service=replies.marked_hosts(reply.out), checked=now)
        else:
            return known
        if known.total >= 100:
            _write(folder / _FILE, known)
    return known


def _read(path: Path) -> HostCount | None:
    with tolerating(log, f"read {path}", OSError, ValueError, KeyError, TypeError):
        kept = json.loads(path.read_bytes())
        if kept["format"] == _FORMAT:
            times = float(kept["counted"]), float(kept["checked"])
            return HostCount(int(kept["total"]), frozenset(kept["out_of_service"]), *times)
    return None


def _write(path: Path, count: HostCount) -> None:
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
    with tolerating(log, f"write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text(json.dumps({"format": _FORMAT, **asdict(count)}, default=sorted))
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
