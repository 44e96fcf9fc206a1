"""Reads recognised lines in their context: tracebacks, torchrun's summary, a load or a save."""

import re
from dataclasses import dataclass

from campaign.logs.findings import Finding, Findings, Trail, quote
from campaign.logs.floods import Floodgate
from campaign.logs.lines import readable
from campaign.logs.origin import NOWHERE, Origin, Placement, expand, numbers
from campaign.logs.table import Kind, Rule, Table

_WARNING = re.compile(r"\b(?:WARN(?:ING)?|[wW]arning|INFO|DEBUG)\b|Warning\b|^\[?W\d{0,4}[ \]]|\]\[[WID]\]")
_HANDLED = re.compile(
    r"(?i)\bretrying\b|\bwill (?:retry|try again)|\bwillRetry=1|\b(?:retry|attempt) \d+ ?(?:/|of) ?\d|"
    r"\bskipping\b|\bignor(?:ing|ed)\b|\bfalling back\b|\bcontinuing\b|\bnon-?fatal\b|\brecovered\b"
)
_RAISED = re.compile(
    r"(?:.{0,120}?\]:? ?)??\s*(?:[\w.]{1,120}(?:Error|Exception|Unreadable)|what\(\))(?::|$)"
)
_ANY_EXCEPTION = Rule(
    Kind.EXCEPTION, r"(?:\w+\.)+[A-Z]\w+(?:: |$)|(?:[A-Z][a-z]+){2,}(?:: |$)|Exception\b", ()
)
_RELAYED = re.compile(r"\(RANK (\d{1,7})\)")
_TRACEBACK_LINES = 500
_SOURCE_CODE = re.compile(r"\s+(?:raise|except|assert|if|return|print|logger|warnings)\b[ (.]|\s*\++ \w")
_SIGNALS = {
    "Killed": 9,
    "Aborted": 6,
    "Terminated": 15,
    "Segmentation fault": 11,
    "Bus error": 7,
    "Illegal instruction": 4,
}
_SIGNALS |= {"SIGKILL": 9, "SIGABRT": 6, "SIGTERM": 15, "SIGSEGV": 11, "SIGBUS": 7, "SIGILL": 4}
# These libraries report their fatal errors at the level of a warning.
_LOUD_WARNING = re.compile(r"[NR]CCL WARN|kernel:|NVRM")
_FALLOUT = (Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN)
_OWN_FAULTS = (Kind.DEVICE, Kind.UNUSABLE, Kind.FAULT, Kind.DETACHED)
_MOST_ORIGINS = 20_000
_MOST_NAMED = 64


@dataclass(slots=True)
class _Thread:
    """What one label has been printing."""

    traceback: Origin | None = None  # of a traceback that has not reached its exception yet
    relayed_rank: int | None = None  # DCP prints the tracebacks of other ranks
    ignored: bool = False
    background: bool = False
    chained: bool = False
    raised: Finding | None = None
    in_summary: bool = False
    summary_host: str | None = None
    dead_next: Finding | None = None


class Collector:
    def __init__(self, table: Table, placement: Placement) -> None:
        self.placement = placement
        self.findings = Findings()
        self.trail = Trail()
        self.transfer: Finding | None = None  # a load or a save that has not ended
        self.training = False  # there were steps, and no load since
        self._table = table
        self._floodgate = Floodgate()
        self._threads: dict[Origin, _Thread] = {}
        self._in_worker = False
        self._loaded = False
        self._lines_to_follow = 0

    def read(self, block: str) -> None:
        done, whole = 0, block
        if not self._lines_to_follow:
            block = self._floodgate.thin(whole, self._table, self.placement)
        for start, end in self._table.sieve.spans(block):
            self._floodgate.allowance -= 1
            done = self._follow_tracebacks(block, done, start)
            self._read_steps(block[done : end + 1])
            self._read_line(readable(block[start:end]))
            done = end + 1
        self._read_steps(block[self._follow_tracebacks(block, done, len(block)) :])
        if block is not whole:
            self.findings.miss_some()

    def _follow_tracebacks(self, block: str, start: int, stop: int) -> int:
        """Read every line for a while, since an exception may have any name. Returns how far it got."""
        while self._lines_to_follow and start < stop:
            end = block.index("\n", start) + 1
            self._lines_to_follow -= 1
            self._read_steps(block[start:end])
            line = readable(block[start : end - 1])
            label, body = self.placement.split(line)
            thread = self._threads.get(label)
            if thread and thread.traceback and _ANY_EXCEPTION.regex.match(body):
                finding = Finding(Kind.EXCEPTION, _ANY_EXCEPTION, quote(line), quote(body), label)
                self._add_error(finding, thread, body, 0)
            start = end
        return start

    def _read_steps(self, block: str) -> None:
        for _ in range(self.trail.read(block)):
            self.findings.step()
            self.transfer, self.training, self._in_worker = None, True, False
            self._threads.clear()
            self._lines_to_follow = 0

    def _read_line(self, line: str) -> None:
        label, body = self.placement.split(line)
        found = self._table.match(line, body)
        if not found or found[0].kind is Kind.HARMLESS:
            return
        rule, match = found
        if not rule.custom and _SOURCE_CODE.match(body):
            return
        start = max(0, match.start() - (len(match.string) - len(body)))
        groups = {name: text for name, text in match.groupdict().items() if text}
        origin = self.placement.refine(label, body, start)
        if "reporter" in groups:
            origin = origin._replace(host=groups["reporter"])
        self.placement.learn(origin)
        self.placement.tasks_are_nodes |= "elastic" in body or rule.kind is Kind.SUMMARY
        if len(self._threads) >= _MOST_ORIGINS:
            self._threads.clear()
        thread = self._threads.setdefault(label, _Thread())
        finding = Finding(
            rule.kind, rule, quote(line, start + len(line) - len(body)), quote(body, start), origin
        )

        match rule.kind:
            case Kind.ADDRESS:
                self.placement.learn_address(groups["host"], origin)
            case Kind.TRACEBACK:
                thread.traceback, self._lines_to_follow = origin, _TRACEBACK_LINES
                thread.relayed_rank = int(relayed[1]) if (relayed := _RELAYED.search(body)) else None
                finding.kind, finding.tentative = Kind.CRASH, True
                self.findings.add(finding)
            case Kind.IGNORED:
                thread.ignored = True
            case Kind.BACKGROUND:
                thread.background = True
            case Kind.CHAINED:
                thread.chained = True
            case Kind.WORKER:
                self._in_worker = True
            case Kind.SETTLED:
                self._loaded = "load" in body.lower()
                self.transfer = None
            case Kind.LOADING | Kind.SAVING:
                self.transfer, self._loaded = finding, False
                self.training &= rule.kind is Kind.SAVING
            case Kind.SUMMARY:
                thread.in_summary = True
            case Kind.DEAD_NEXT:
                thread.dead_next = finding
            case Kind.SUMMARY_HOST if thread.dead_next:
                finding.kind, finding.named = Kind.DEAD, _named(groups)
                finding.message = f"{thread.dead_next.message} {finding.message}"
                self.findings.add(finding)
                thread.dead_next = None
            case Kind.SUMMARY_HOST:
                thread.summary_host = groups["host"]
            case Kind.SUMMARY_EXIT:
                if thread.in_summary:
                    groups |= {"host": thread.summary_host} if thread.summary_host else {}
                    finding.message = f"{thread.summary_host or 'torchrun'}: {finding.message}"
                    self._add_exit(finding, groups)
                thread.in_summary, thread.summary_host = False, None
            case Kind.EXIT:
                self._add_exit(finding, groups)
            case _:
                finding.named = _named(groups) or self._other_subject(finding, thread)
                self._add_error(finding, thread, body, start)

    def _other_subject(self, finding: Finding, thread: _Thread) -> tuple[Origin, ...]:
        """Whom a fault is about, when that is not simply whoever printed it."""
        if finding.kind not in _OWN_FAULTS or finding.rule.custom:
            return ()
        if thread.traceback and thread.relayed_rank is not None:
            return (Origin(rank=thread.relayed_rank),)
        subject = self.placement.subject(finding.origin, finding.message)
        return () if subject == finding.origin else (subject,)

    def _add_exit(self, finding: Finding, groups: dict[str, str]) -> None:
        if signal := groups.get("signal"):
            status = -(int(signal) if signal.isdigit() else _SIGNALS.get(signal, 1))
        else:
            status = int(groups.get("code", 1))
            status = 128 - status if 128 < status < 160 else status
        if not status:
            return
        if "host" in groups or "rank" in groups:
            rank = int(groups["rank"]) if "rank" in groups else None
            tasks = [int(task) for task in numbers(groups.get("tasks", ""))]
            finding.origin = Origin(groups.get("host"), rank, tasks[0] if tasks else None)
            self.placement.learn(finding.origin)
            for task in tasks[1:64]:
                self.placement.learn(finding.origin._replace(task=task))
        finding.kind, finding.status, finding.fatal = Kind.EXIT, status, True
        self.findings.add(finding)

    def _add_error(self, finding: Finding, thread: _Thread, body: str, start: int) -> None:
        warned = _WARNING.search(
            body, 0, start + 12 if start else _prefix_length(body)
        ) and not _LOUD_WARNING.search(body)
        raised = (_RAISED.match(body) and not warned) or (finding.kind is Kind.EXCEPTION and thread.traceback)
        if not raised and not finding.rule.custom:
            finding.tentative = bool(warned or (finding.kind is not Kind.LINK and _HANDLED.search(body)))
        if finding.kind is Kind.CORRUPT and self._loading_checkpoint():
            finding.kind = Kind.CHECKPOINT
        if not raised:
            self.findings.add(finding)
            return
        finding.tentative = thread.ignored or (thread.traceback is None and bool(_HANDLED.search(body)))
        finding.fatal = not (finding.tentative or thread.background)
        if finding.origin == NOWHERE and thread.traceback:
            finding.origin = thread.traceback
        if thread.chained and thread.raised and finding.kind is Kind.EXCEPTION:
            if thread.raised.kind is Kind.EXCEPTION:  # the last of a chain is the one that ended the process
                thread.raised.line, thread.raised.message = finding.line, finding.message
            elif thread.raised.kind in _FALLOUT:
                finding.kind = Kind.CRASH
        thread.raised = self.findings.add(finding)
        thread.traceback, thread.ignored, thread.chained = None, False, False
        thread.background = False

    def _loading_checkpoint(self) -> bool:
        saving = self.transfer is not None and self.transfer.kind is Kind.SAVING
        return not (self.training or saving or self._loaded or self._in_worker)


def _prefix_length(body: str) -> int:
    """Where a logger's own words end: at the name of an exception, or soon."""
    found = body.find("Error")
    return found if 0 <= found < 160 else 12


def _named(groups: dict[str, str]) -> tuple[Origin, ...]:
    if "host" in groups:
        return tuple(Origin(host=host) for host in expand(groups["host"])[:_MOST_NAMED])
    if "rank" in groups:  # a user's group may have caught something else, and then names nobody
        return tuple(Origin(rank=int(rank)) for rank in numbers(groups["rank"])[:_MOST_NAMED]) or (NOWHERE,)
    return ()
