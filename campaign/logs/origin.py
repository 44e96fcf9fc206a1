"""Who printed a line, and which of the job's hosts that is."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from campaign.node.names import short_host

_NAME = r"[A-Za-z0-9][\w.-]{0,200}"
_LABEL = re.compile(
    rf"""\s*(?:
        \[rank(?P<rank>\d{{1,7}})\]:                     # torch.distributed
      | \[\d+,(?P<mpi_rank>\d{{1,7}})\]<std\w+>:         # Open MPI
      | \[(?P<hydra_rank>\d{{1,7}})\](?=\s)              # MPICH
      | \[(?P<role>[a-z_]+)\d+\]:                        # torchrun; a local rank
      | \[(?P<role_host>{_NAME}):\d{{1,2}}\]:?            # torchrun --role "$(hostname):"
      | (?P<task>\d{{1,7}}):(?=\s|\[|$)                  # srun
      | (?P<host>{_NAME})(?:\ (?P<pals_rank>\d{{1,7}}))?:(?=\s|$)  # PALS, pdsh
      | \(\w[\w.]*\ pid=\d+(?:,\ ip=(?P<address>[\d.]+))?\)        # Ray
    )\ ?""",
    re.VERBOSE,
)
_HOST_LIKE = re.compile(
    r"(?!(?i:rank|step|epoch|python|cuda|iter|mlx|hsn|cxi|ib)[\d_.]*$)[a-z][\w.-]*\d[a-z]?"
)
_SELF_NAMED = re.compile(
    rf"""(?:^|\s)(?P<nccl>{_NAME}):\d+:\d+\ \[\d+\]\ [NR]CCL
       | \[(?P<mpi>{_NAME}):\s*\d+(?:\s*:\d+)*\]
       | \]\ \[(?P<cray>{_NAME})\]\ -\ Abort
       | \d:\d\d\S*\ (?P<syslog>{_NAME})\ kernel:
       | slurmstepd-(?P<slurm>{_NAME}):
       | <warn>\ (?P<libfabric>{_NAME}):""",
    re.VERBOSE,
)
# A rank in a process group other than the default one is not a global rank.
_OWN_RANK = re.compile(
    r"(?i)(?:[\[(]|\[PG (?:ID )?0\b[^\]]{0,60} |^)(?:global[ _])?rank[ :=_]{0,2}(\d{1,7})(?:/\d+)?[\]):]"
)
_TOKEN = re.compile(r"(?i)(\b(?:to|from|peer|with|master\w*|remote)\W{1,3})?(?<![\w./-])([a-z0-9][\w.-]*)")
_RANK_IN_PROSE = re.compile(r"(?i)(?<![\[\w-])(?<!local )rank[ :=]{1,2}(\d{1,7})\b(?!\])")
_RANGE = re.compile(r"(.*)\[([\d,-]+)\]")
_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_MOST_LEARNT = 50_000


class Origin(NamedTuple):
    host: str | None = None
    rank: int | None = None
    task: int | None = None  # srun's label: a rank or, under torchrun, a node


NOWHERE = Origin()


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


class Placement:
    """The job's hosts, and what the log has told of where ranks, tasks and addresses are."""

    def __init__(self, hosts: Sequence[str], ranks_per_node: int, addresses: Mapping[str, str]) -> None:
        self.hosts = tuple(hosts)
        self.ranks_per_node = max(1, ranks_per_node)
        self.tasks_are_nodes = False
        self._spelling = {short_host(host): host for host in reversed(self.hosts)}
        self._addresses = dict(addresses)
        self._ranks: dict[int, str] = {}
        self._tasks: dict[int, str] = {}
        self._highest_task = 0

    def split(self, line: str) -> tuple[Origin, str]:
        """The origin that a line's labels give, and the rest of the line."""
        host = rank = task = None
        position = 0
        while label := _LABEL.match(line, position):
            if name := label["host"]:
                if not self._is_host(name):
                    break
                host = name
            if (name := label["role_host"]) and self._is_host(name):
                host = name
            host = host or label["address"]
            self.tasks_are_nodes |= bool(label["role"])
            if number := label["rank"]:
                rank = int(number)
            elif number := label["mpi_rank"] or label["hydra_rank"] or label["pals_rank"] or label["task"]:
                task = int(number) if task is None else task
            position = label.end()
        return Origin(host, rank, task), line[position:]

    def refine(self, origin: Origin, body: str, message_start: int) -> Origin:
        """Add what the program's own prefix says. Names inside the message may be peers, and are left out."""
        host, rank, task = origin
        if (host is None or _ADDRESS.fullmatch(host)) and (named := _SELF_NAMED.search(body, 0, 400)):
            name = named[named.lastgroup or 0]
            host = name if self._is_host(name) else host
        prefix = body[: min(message_start, 300)]
        if host is None and rank is None and task is None:
            mentioned = self._mentioned(prefix)
            host = mentioned.pop() if len(mentioned) == 1 else None
        if rank is None and task is None and (own := _OWN_RANK.search(prefix)):
            rank = int(own[1])
        return Origin(host, rank, task)

    def subject(self, origin: Origin, message: str) -> Origin:
        """Whose device a message is about. One rank may pass on another's error, which leaves it in doubt."""
        others = [Origin(host=host) for host in self._mentioned(message)]
        others += [Origin(rank=int(rank)) for rank in _RANK_IN_PROSE.findall(message)[:8]]
        if origin != NOWHERE:
            others.insert(0, origin)
        return others[0] if len({self.host_of(each) for each in others}) == 1 else NOWHERE

    def _mentioned(self, text: str) -> set[str]:
        """The job's hosts in a text, except those that it calls peers."""
        return {short_host(name) for peer, name in _TOKEN.findall(text) if not peer} & self._spelling.keys()

    def learn(self, origin: Origin) -> None:
        host, rank, task = origin
        if task is not None:
            self._highest_task = max(self._highest_task, task)
            self.tasks_are_nodes |= rank is not None and rank != task
        if host is not None and len(self._ranks) + len(self._tasks) < _MOST_LEARNT:
            if rank is not None:
                self._ranks[rank] = host
            if task is not None:
                self._tasks[task] = host

    def learn_address(self, address: str, origin: Origin) -> None:
        host = self.host_of(origin)
        if host and len(self._addresses) < _MOST_LEARNT and self._addresses.setdefault(address, host) != host:
            self._addresses[address] = ""  # a bridge's address, the same on every host

    def host_of(self, origin: Origin) -> str | None:
        """The host as the job spells it; None when it is unknown or not one of the job's."""
        if origin.host is not None and (host := self.named(origin.host)):
            return host
        if origin.host is not None and not _ADDRESS.fullmatch(origin.host):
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
        name = self._addresses.get(name, name)
        if self.hosts:
            return self._spelling.get(short_host(name))
        return None if _ADDRESS.fullmatch(name) or name in ("", "localhost") else short_host(name)

    def _one_task_per_node(self) -> bool:
        if self._highest_task >= len(self.hosts):
            return False
        return self.tasks_are_nodes or any(
            task and self.named(self._tasks.get(task, "")) == self.hosts[task]
            for task in range(min(len(self.hosts), 8))
        )

    def _at(self, index: int) -> str | None:
        return self.hosts[index] if index < len(self.hosts) else None

    def _is_host(self, name: str) -> bool:
        if short_host(name) in self._spelling or name in self._addresses:
            return True
        return bool(_HOST_LIKE.fullmatch(name.partition(".")[0])) and not name.endswith(
            ("Error", ".py", ".sh")
        )
