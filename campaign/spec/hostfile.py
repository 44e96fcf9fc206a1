"""Lists of hosts, as schedulers and people write them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.node.names import short_host

MOST_HOSTS = 200_000

_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_SLOTS = re.compile(r"(?<!\s)\s++(?:[\w-]++\s*+=\s*+\S+|\d++(?=\s|$))|:\d++(?=[\s,;]|$)")
_ENTRY = re.compile(r"(?:\[[^\[\]]*+\]|[^\s,;\"'])++")
_RANGES = re.compile(r"\[([^\[\]]*+)\]")
_SPAN = re.compile(r"\s*(\d{1,18})(?:-(\d{1,18})(?:/\d{1,9})?)?\s*")
_LONGEST_NAME = 255
_MOST_SLOTS = 2_000_000  # a scheduler may name a host once for each rank
_HEADERS = {"host", "hosts", "hostname", "hostnames", "node", "nodes", "nodelist"}


def expand_hosts(entries: Iterable[str]) -> list[str]:
    """Names and ranges such as `n[1-4]`, each host once and in the order given."""
    hosts: dict[str, str] = {}
    for entry in (entry for text in entries for entry in _ENTRY.findall(text)):
        for host in _expand(entry) if "[" in entry else [entry]:
            if not _HOST.fullmatch(host) or len(host) > _LONGEST_NAME:
                raise BadInput(f"{host[:_LONGEST_NAME]!r} is not a host name")
            hosts.setdefault(short_host(host), host)
        if len(hosts) > MOST_HOSTS:
            raise BadInput(f"more than {MOST_HOSTS} hosts are named")
    return list(hosts.values())


def _expand(entry: str) -> list[str]:
    from ClusterShell.NodeSet import NodeSet, NodeSetException

    malformed = BadInput(f"{entry[:_LONGEST_NAME]!r} is not a range of hosts such as node[01-04]")
    ranges = [[_SPAN.fullmatch(span) for span in text.split(",")] for text in _RANGES.findall(entry)]
    pattern = _RANGES.sub("0", entry)
    if not all(map(all, ranges)) or not _HOST.fullmatch(pattern) or len(pattern) > _LONGEST_NAME:
        raise malformed
    # Counted before anything is built, since a few ranges in a row multiply past any memory.
    sizes = (sum(abs(int(s[2] or s[1]) - int(s[1])) + 1 for s in spans if s) for spans in ranges)
    if math.prod(sizes) > MOST_HOSTS:
        raise BadInput(f"{entry[:_LONGEST_NAME]} names more than {MOST_HOSTS} hosts")
    try:
        return list(NodeSet(entry, resolver=None))
    except NodeSetException:
        raise malformed from None


def read_hosts(path: Path) -> list[str]:
    """Takes comments, repeated hosts, and slot counts such as `n1:4` and `n1 slots=4`."""
    hosts = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            hosts += expand_hosts([_SLOTS.sub("", line.partition("#")[0].strip())])
            if len(hosts) > _MOST_SLOTS:
                raise BadInput(f"more than {_MOST_SLOTS} slots are named")
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {error}") from None
    if len(hosts) > 1 and hosts[0].lower() in _HEADERS:  # a table's heading
        del hosts[0]
    hosts = expand_hosts(hosts)
    if not hosts:
        raise BadInput(f"{path} names no host")
    return hosts
