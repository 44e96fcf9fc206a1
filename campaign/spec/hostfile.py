"""Lists of hosts, as schedulers and people write them."""

import re
from collections.abc import Iterable
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.node.names import short_host

MOST_HOSTS = 200_000

_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_SLOTS = re.compile(r"\s+[\w-]+\s*=\s*\S+|:\d+(?=[\s,;]|$)|\s+\d+(?=\s|$)")
_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^\s,;\"'])+")
_HEADERS = {"host", "hosts", "hostname", "hostnames", "node", "nodes", "nodelist"}


def expand_hosts(entries: Iterable[str]) -> list[str]:
    """Names and ranges such as `n[1-4]`, each host once and in the order given."""
    hosts: dict[str, str] = {}
    for entry in (entry for text in entries for entry in _ENTRY.findall(text)):
        for host in _expand(entry) if "[" in entry else [entry]:
            if not _HOST.fullmatch(host):
                raise BadInput(f"{host!r} is not a host name")
            hosts.setdefault(short_host(host), host)
    return list(hosts.values())


def _expand(entry: str) -> list[str]:
    from ClusterShell.NodeSet import NodeSet, NodeSetException

    spans = (abs(int(high) - int(low)) for low, high in re.findall(r"(\d{1,18})-(\d{1,18})(?=[,\]/])", entry))
    try:
        if max(spans, default=0) > MOST_HOSTS or len(hosts := NodeSet(entry, resolver=None)) > MOST_HOSTS:
            raise BadInput(f"{entry} names more than {MOST_HOSTS} hosts")
    except NodeSetException:
        raise BadInput(f"{entry!r} is not a range of hosts such as node[01-04]") from None
    return list(hosts)


def read_hosts(path: Path) -> list[str]:
    """Takes comments, repeated hosts, and slot counts such as `n1:4` and `n1 slots=4`."""
    hosts = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            hosts += expand_hosts([_SLOTS.sub("", line.partition("#")[0].strip())])
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {error}") from None
    hosts = expand_hosts(hosts[len(hosts) > 1 and hosts[0].lower() in _HEADERS :])
    if not hosts:
        raise BadInput(f"{path} names no host")
    return hosts
