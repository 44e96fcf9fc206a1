"""Maps the ranks, tasks, names and addresses that a log mentions to the job's hosts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from campaign.node.names import short_host

_HOST_LIKE = re.compile(
    r"(?!(?i:rank|step|epoch|python|cuda|iter|mlx|hsn|cxi|ib)[\d_.]*$)[a-z][\w.-]*\d[a-z]?"
)
# Hosts of such names are mostly numbered with more digits than a device is, or with leading zeros.
_INDEX = re.compile(
    r"(?i)(?:gpu|xpu|hpu|npu|tpu|cpu|cuda|hip|gcd|card|tile|dev|device|nic|numa)[_-]?(?:\d|1[0-5])"
    r"|(?:task|rank|local_?rank|worker|proc|process|thread|actor|replica|shard|stage|[dtp]p)[_-]?(?:0|[1-9]\d*)"
    r"|\d+"
)
_LOOPBACK = re.compile(r"(?i)(?:ip6-)?localhost\d?(?:\..*)?|127(?:\.\d+){3}|0\.0\.0\.0")
_RANGE = re.compile(r"(.*)\[([\d,-]+)\]")
_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_MAX_LEARNT = 50_000


class Origin(NamedTuple):
    """A process, as far as a line identifies it."""

    host: str | None = None
    rank: int | None = None
    task: int | None = None  # srun's label: a rank or, under torchrun, a node


NOWHERE = Origin()


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def is_index(name: str) -> bool:
    """Whether the word numbers a device or a task, as `gpu3` and `task12` do."""
    return bool(_INDEX.fullmatch(name))


def is_loopback(name: str) -> bool:
    return bool(_LOOPBACK.fullmatch(name))


def expand(names: str) -> list[str]:
    """The hosts of a Slurm range such as `n[01-03,07]`."""
    match = _RANGE.fullmatch(names)
    if not match:
        return [names]
    return [f"{match[1]}{number}" for number in numbers(match[2])]


def numbers(ranges: str) -> list[str]:
    """The members of `01-03,07`, zero padding kept; only the first few thousand."""
    found: list[str] = []
    for low, high in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        last = min(int(high or low), int(low) + 4096 - len(found))
        found += [str(number).zfill(len(low)) for number in range(int(low), last + 1)]
    return found


class HostMap:
    """The job's hosts, and what the log has told of where ranks, tasks and addresses are."""

    def __init__(self, hosts: Sequence[str], ranks_per_node: int, addresses: Mapping[str, str]) -> None:
        self.hosts = tuple(hosts)
        self.ranks_per_node = max(1, ranks_per_node)
        self.tasks_are_nodes = False  # the launcher started one torchrun on each node
        self._spelling = {short_host(host): host for host in reversed(self.hosts)}
        self._addresses = dict(addresses)
        self._ranks: dict[int, str] = {}
        self._tasks: dict[int, str] = {}
        self._highest_task = 0

    def among(self, names: Iterable[str]) -> set[str]:
        """The short names of those that are the job's hosts."""
        return {short_host(name) for name in names} & self._spelling.keys()

    def learn(self, origin: Origin) -> None:
        """Remember the host of a rank or a task, when one line gives both."""
        host, rank, task = origin
        if task is not None:
            self._highest_task = max(self._highest_task, task)
            self.tasks_are_nodes |= rank is not None and rank != task
        if (
            host is not None
            and not self._is_anonymous(host)
            and len(self._ranks) + len(self._tasks) < _MAX_LEARNT
        ):
            if rank is not None:
                self._ranks[rank] = host
            if task is not None:
                self._tasks[task] = host

    def learn_address(self, address: str, origin: Origin) -> None:
        """Remember an address that the origin gives as its own."""
        host = None if self._is_anonymous(address) else self.host_of(origin)
        if host and len(self._addresses) < _MAX_LEARNT and self._addresses.setdefault(address, host) != host:
            self._addresses[address] = ""  # a bridge's address, the same on every host

    def host_of(self, origin: Origin) -> str | None:
        """The host as the job spells it; None when it is unknown or not one of the job's."""
        if origin.host is not None and (host := self.named(origin.host)):
            return host
        if origin.host is not None and not is_address(origin.host) and not self._is_anonymous(origin.host):
            return None  # another machine's name: ranks cannot be trusted to be this job's
        if origin.task in self._tasks:
            return self.named(self._tasks[origin.task])
        if origin.rank in self._ranks:
            return self.named(self._ranks[origin.rank])
        if origin.rank is not None:
            return self._at(origin.rank // self.ranks_per_node)
        if origin.task is not None:
            return self._at(origin.task if self._one_task_per_node() else origin.task // self.ranks_per_node)
        return None

    def rank_of(self, origin: Origin) -> int | None:
        if origin.rank is not None or (self._one_task_per_node() and self.ranks_per_node > 1):
            return origin.rank
        return origin.task

    def named(self, name: str) -> str | None:
        """The job's host of this name or address."""
        name = self._addresses.get(name, name)
        if self.hosts:
            return self._spelling.get(short_host(name))
        return None if not name or is_address(name) or self._is_anonymous(name) else short_host(name)

    def _one_task_per_node(self) -> bool:
        if self._highest_task >= len(self.hosts):
            return False
        return self.tasks_are_nodes or any(
            task and self.named(self._tasks.get(task, "")) == self.hosts[task]
            for task in range(min(len(self.hosts), 8))
        )

    def _is_anonymous(self, name: str) -> bool:
        """Every machine calls itself `localhost`. That is a host's name only in a job that lists it."""
        return is_loopback(name) and short_host(name) not in self._spelling

    def _at(self, index: int) -> str | None:
        return self.hosts[index] if index < len(self.hosts) else None

    def is_host(self, name: str) -> bool:
        """Whether a word that labels a line is the name of a machine, of this job or not."""
        if short_host(name) in self._spelling or name in self._addresses:
            return True
        if self._is_anonymous(name):
            return False
        return bool(_HOST_LIKE.fullmatch(name.partition(".")[0])) and not name.endswith(
            ("Error", ".py", ".sh")
        )
