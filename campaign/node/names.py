"""One spelling for each host, and which host this is."""

from __future__ import annotations

import os
import re

VIRTUAL = "CAMPAIGN_VIRTUAL_NODES"  # set where several "hosts" share one machine

_ADDRESS = re.compile(r"\d+(\.\d+){3}$")
_INTERFACE = re.compile(r"-hsn\d*$")


def short_host(name: str) -> str:
    """The form by which hosts are compared: no domain, no `-hsn0`, lower case."""
    name = name.strip().lower()
    return name if _ADDRESS.match(name) else _INTERFACE.sub("", name.partition(".")[0])


def locate(hosts: list[str], per_node: int, rank_variables: list[str]) -> tuple[str, int]:
    """This process's host and rank, from whichever launcher started it.

    The host's own name wins over the launcher's numbering, so that rank 0 is always on the first host.
    """
    rank = next((int(os.environ[name]) for name in rank_variables if name in os.environ), 0)
    own = short_host(os.environ.get("SLURMD_NODENAME") or os.uname().nodename)
    if own in hosts and rank_variables and not os.environ.get(VIRTUAL):
        return own, hosts.index(own) * per_node + rank % per_node
    return hosts[rank // per_node], rank
