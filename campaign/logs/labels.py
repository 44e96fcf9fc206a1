"""Reads who printed a line from the labels that launchers, libraries and loggers put before it."""

import re
from functools import lru_cache

from campaign.logs.lines import with_zeros
from campaign.logs.origin import NOWHERE, HostMap, Origin, is_address, is_index, is_loopback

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
      | \((?:raylet|\w[\w.]*\ pid=\d+)(?:,\ ip=(?P<address>[\d.]+))?\)  # Ray
    )\ ?""",
    re.VERBOSE,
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
_LOOKALIKE = re.compile(r"\b(?:on|of|at|host|node) ([a-z_-]+\d+)")
_RANK_IN_PROSE = re.compile(r"(?i)(?<![\[\w-])(?<!local )rank[ :=]{1,2}(\d{1,7})\b(?!\])")


def split_labels(line: str, host_map: HostMap) -> tuple[Origin, str]:
    """The origin that a line's labels give, and the rest of the line."""
    host = rank = task = None
    position = 0
    while label := _LABEL.match(line, position):
        if name := label["host"]:
            # `gpu3:` may be a launcher's label only at the start of the line, and for a host of the job.
            if is_index(name) and not label["pals_rank"] and (position or not host_map.among([name])):
                position = label.end()
                continue
            if not host_map.is_host(name) and not is_loopback(name):
                break
            host = name
        if (
            (name := label["role_host"])
            and host_map.is_host(name)
            and (host_map.among([name]) or not is_index(name))
        ):
            host = name
        host = host or label["address"]
        host_map.tasks_are_nodes |= bool(label["role"])
        if number := label["rank"]:
            rank = int(number)
        elif number := label["mpi_rank"] or label["hydra_rank"] or label["pals_rank"] or label["task"]:
            task = int(number) if task is None else task
        position = label.end()
    return Origin(host, rank, task), line[position:]


def refine_origin(origin: Origin, body: str, message_start: int, host_map: HostMap) -> Origin:
    """Add what the program's own prefix says. Names inside the message may be peers, and are left out."""
    host, rank, task = origin
    if (
        (host is None or is_address(host))
        and _has_own_name(with_zeros(body[:400]))
        and (named := _SELF_NAMED.search(body, 0, 400))
    ):
        name = named[named.lastgroup or 0]
        if host_map.is_host(name):
            if host:  # Ray's label gave the address of the host that now names itself
                host_map.learn_address(host, Origin(name))
            host = name
    prefix = body[: min(message_start, 300)]
    if host is None and rank is None and task is None:
        mentioned = _mentioned(prefix, host_map)
        host = mentioned.pop() if len(mentioned) == 1 else None
    if rank is None and task is None and (own := _OWN_RANK.search(prefix)):
        rank = int(own[1])
    return Origin(host, rank, task)


@lru_cache(maxsize=1024)
def _has_own_name(shape: str) -> bool:
    """Cached, since the search is slow and the lines of a flood differ only in their digits."""
    return bool(_SELF_NAMED.search(shape))


def subject_of(origin: Origin, message: str, host_map: HostMap) -> Origin:
    """Whose device a message is about. One rank may pass on another's error, which leaves it in doubt."""
    others = [Origin(host=host) for host in _mentioned(message, host_map)]
    others += [Origin(rank=int(rank)) for rank in _RANK_IN_PROSE.findall(message)[:8]]
    if origin != NOWHERE:
        # `gpu1` blames no host of that name, but it may mean that host, and so leaves the subject in doubt.
        lookalikes = host_map.among(name for name in _LOOKALIKE.findall(message) if is_index(name))
        others = [origin, *others, *(Origin(host=host) for host in lookalikes)]
    return others[0] if len({host_map.host_of(each) for each in others}) == 1 else NOWHERE


def _mentioned(text: str, host_map: HostMap) -> set[str]:
    """The job's hosts in a text, except those that it calls peers and those that read as a device."""
    hosts = host_map.among(name for peer, name in _TOKEN.findall(text) if not peer)
    return {host for host in hosts if not is_index(host)}
