"""Reads a launcher's reports of how processes ended, which may span several lines, as torchrun's do."""

from dataclasses import dataclass

from campaign.logs.findings import Finding
from campaign.logs.kinds import Kind
from campaign.logs.origin import HostMap, Origin, numbers

REPORT_LINES = (
    Kind.EXIT,
    Kind.SUMMARY,
    Kind.SUMMARY_HOST,
    Kind.SUMMARY_RANK,
    Kind.SUMMARY_EXIT,
    Kind.DEAD_NEXT,
)

_SIGNALS = {
    "Killed": 9,
    "Aborted": 6,
    "Terminated": 15,
    "Segmentation fault": 11,
    "Bus error": 7,
    "Illegal instruction": 4,
}
_SIGNALS |= {"SIGKILL": 9, "SIGABRT": 6, "SIGTERM": 15, "SIGSEGV": 11, "SIGBUS": 7, "SIGILL": 4}
_MAX_TASKS = 64


@dataclass(slots=True)
class LauncherReport:
    """What one launcher has said so far of the first process that failed."""

    in_summary: bool = False
    host: str | None = None
    rank: int | None = None
    dead_next: Finding | None = None  # says that the host on a later line is down

    def read(self, line: Finding, groups: dict[str, str], host_map: HostMap) -> Finding | None:
        """Take a line of a kind in REPORT_LINES. Returns the finding that it completes, if any."""
        match line.kind:
            case Kind.EXIT:
                return _as_exit(line, groups, host_map)
            case Kind.SUMMARY:
                self.in_summary = True
            case Kind.DEAD_NEXT:
                self.dead_next = line
            case Kind.SUMMARY_HOST if self.dead_next:
                line.kind, line.named = Kind.DEAD, (Origin(groups["host"]),)
                line.message = f"{self.dead_next.message} {line.message}"
                self.dead_next = None
                return line
            case Kind.SUMMARY_HOST:
                self.host = groups["host"]
            case Kind.SUMMARY_RANK:
                self.rank = int(groups["rank"])
            case Kind.SUMMARY_EXIT:
                ending = self._root_cause(line, groups, host_map) if self.in_summary else None
                self.in_summary, self.host, self.rank = False, None, None
                return ending
        return None

    def _root_cause(self, line: Finding, groups: dict[str, str], host_map: HostMap) -> Finding | None:
        if self.rank is not None:
            # torchrun gives the name that its machine resolves to, which may be `localhost` or a container's.
            known = self.host is not None and host_map.named(self.host)
            line.origin = Origin(self.host if known else line.origin.host, self.rank, line.origin.task)
        elif self.host:
            line.origin = Origin(self.host)
        host_map.learn(line.origin)
        who = f"rank {self.rank}" if self.rank is not None else self.host or "torchrun"
        line.message = f"{who}: {line.message}"
        return _as_exit(line, groups, host_map)


def _as_exit(line: Finding, groups: dict[str, str], host_map: HostMap) -> Finding | None:
    """The line as a process's exit, with that process as its origin. None for exit code 0."""
    if signal := groups.get("signal"):
        status = -(int(signal) if signal.isdigit() else _SIGNALS.get(signal, 1))
    else:
        status = int(groups.get("code", 1))
        status = 128 - status if 128 < status < 160 else status
    if not status:
        return None
    if "host" in groups or "rank" in groups:
        rank = int(groups["rank"]) if "rank" in groups else None
        tasks = [int(task) for task in numbers(groups.get("tasks", ""))]
        line.origin = Origin(groups.get("host"), rank, tasks[0] if tasks else None)
        host_map.learn(line.origin)
        for task in tasks[1:_MAX_TASKS]:
            host_map.learn(line.origin._replace(task=task))
    line.kind, line.status, line.fatal = Kind.EXIT, status, True
    return line
