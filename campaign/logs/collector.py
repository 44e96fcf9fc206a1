"""Turns the lines that match a signature into findings, by reading each in its context.

The context is what the same process printed before: a traceback, a launcher's summary, a load or a save.
"""

import re
from dataclasses import dataclass

from campaign.logs.findings import Finding, Findings, quote
from campaign.logs.floods import FloodSampler
from campaign.logs.kinds import Kind
from campaign.logs.labels import refine_origin, split_labels, subject_of
from campaign.logs.lines import readable
from campaign.logs.origin import NOWHERE, HostMap, Origin, expand, numbers
from campaign.logs.recent_steps import RecentSteps
from campaign.logs.table import Rule, SignatureTable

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
_FATAL_WARNING = re.compile(r"[NR]CCL WARN|kernel:|NVRM")
_SECONDARY = (Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN)
_OWN_FAULTS = (Kind.DEVICE, Kind.UNUSABLE, Kind.FAULT, Kind.DETACHED)
_MAX_STREAMS = 20_000
_MAX_NAMED = 64


@dataclass(slots=True)
class _Stream:
    """What the process behind one label has been printing. Lines of many processes are interleaved."""

    traceback: Origin | None = None  # of a traceback that has not reached its exception yet
    relayed_rank: int | None = None  # DCP prints the tracebacks of other ranks
    ignored: bool = False  # the next exception does not end the process
    background: bool = False  # the next exception ends only a thread
    chained: bool = False  # the next exception follows from `raised`
    raised: Finding | None = None  # the last exception
    in_summary: bool = False  # a launcher is describing the first process that failed
    summary_host: str | None = None
    dead_next: Finding | None = None  # says that the host on a later line is down


class FindingCollector:
    """Reads a log block by block, and keeps its findings and its last steps."""

    def __init__(self, table: SignatureTable, host_map: HostMap) -> None:
        self.host_map = host_map
        self.findings = Findings()
        self.recent_steps = RecentSteps()
        self.transfer: Finding | None = None  # a load or a save that has not ended
        self.training = False  # there were steps, and no load since
        self._table = table
        self._sampler = FloodSampler()
        self._streams: dict[Origin, _Stream] = {}
        self._in_worker = False
        self._loaded = False
        self._lines_to_follow = 0

    def read(self, block: str) -> None:
        done, whole = 0, block
        if not self._lines_to_follow:
            block = self._sampler.sample(whole, self._table, self.host_map)
        for start, end in self._table.sieve.spans(block):
            self._sampler.allowance -= 1
            done = self._follow_tracebacks(block, done, start)
            self._read_steps(block[done : end + 1])
            self._read_line(readable(block[start:end]))
            done = end + 1
        self._read_steps(block[self._follow_tracebacks(block, done, len(block)) :])
        if block is not whole:
            self.findings.mark_incomplete()

    def _follow_tracebacks(self, block: str, start: int, stop: int) -> int:
        """Read every line for a while, since an exception may have any name. Returns how far it got."""
        while self._lines_to_follow and start < stop:
            end = block.index("\n", start) + 1
            self._lines_to_follow -= 1
            self._read_steps(block[start:end])
            line = readable(block[start : end - 1])
            label, body = split_labels(line, self.host_map)
            stream = self._streams.get(label)
            if stream and stream.traceback and _ANY_EXCEPTION.regex.match(body):
                finding = Finding(Kind.EXCEPTION, _ANY_EXCEPTION, quote(line), quote(body), label)
                self._add_error(finding, stream, body, 0)
            start = end
        return start

    def _read_steps(self, block: str) -> None:
        for _ in range(self.recent_steps.read(block)):
            self.findings.step()
            self.transfer, self.training, self._in_worker = None, True, False
            self._streams.clear()
            self._lines_to_follow = 0

    def _read_line(self, line: str) -> None:
        label, body = split_labels(line, self.host_map)
        found = self._table.match(line, body)
        if not found or found[0].kind is Kind.HARMLESS:
            return
        rule, match = found
        if not rule.custom and _SOURCE_CODE.match(body):
            return
        start = max(0, match.start() - (len(match.string) - len(body)))
        groups = {name: text for name, text in match.groupdict().items() if text}
        origin = refine_origin(label, body, start, self.host_map)
        if "reporter" in groups:
            origin = origin._replace(host=groups["reporter"])
        self.host_map.learn(origin)
        self.host_map.tasks_are_nodes |= "elastic" in body or rule.kind is Kind.SUMMARY
        if len(self._streams) >= _MAX_STREAMS:
            self._streams.clear()
        stream = self._streams.setdefault(label, _Stream())
        finding = Finding(
            rule.kind, rule, quote(line, start + len(line) - len(body)), quote(body, start), origin
        )

        match rule.kind:
            case Kind.ADDRESS:
                self.host_map.learn_address(groups["host"], origin)
            case Kind.TRACEBACK:
                stream.traceback, self._lines_to_follow = origin, _TRACEBACK_LINES
                stream.relayed_rank = int(relayed[1]) if (relayed := _RELAYED.search(body)) else None
                finding.kind, finding.tentative = Kind.CRASH, True
                self.findings.add(finding)
            case Kind.IGNORED:
                stream.ignored = True
            case Kind.BACKGROUND:
                stream.background = True
            case Kind.CHAINED:
                stream.chained = True
            case Kind.WORKER:
                self._in_worker = True
            case Kind.SETTLED:
                self._loaded = "load" in body.lower()
                self.transfer = None
            case Kind.LOADING | Kind.SAVING:
                self.transfer, self._loaded = finding, False
                self.training &= rule.kind is Kind.SAVING
            case Kind.SUMMARY:
                stream.in_summary = True
            case Kind.DEAD_NEXT:
                stream.dead_next = finding
            case Kind.SUMMARY_HOST if stream.dead_next:
                finding.kind, finding.named = Kind.DEAD, _named(groups)
                finding.message = f"{stream.dead_next.message} {finding.message}"
                self.findings.add(finding)
                stream.dead_next = None
            case Kind.SUMMARY_HOST:
                stream.summary_host = groups["host"]
            case Kind.SUMMARY_EXIT:
                if stream.in_summary:
                    groups |= {"host": stream.summary_host} if stream.summary_host else {}
                    finding.message = f"{stream.summary_host or 'torchrun'}: {finding.message}"
                    self._add_exit(finding, groups)
                stream.in_summary, stream.summary_host = False, None
            case Kind.EXIT:
                self._add_exit(finding, groups)
            case _:
                finding.named = _named(groups) or self._other_subject(finding, stream)
                self._add_error(finding, stream, body, start)

    def _other_subject(self, finding: Finding, stream: _Stream) -> tuple[Origin, ...]:
        """Whom a fault is about, when that is not simply whoever printed it."""
        if finding.kind not in _OWN_FAULTS or finding.rule.custom:
            return ()
        if stream.traceback and stream.relayed_rank is not None:
            return (Origin(rank=stream.relayed_rank),)
        subject = subject_of(finding.origin, finding.message, self.host_map)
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
            self.host_map.learn(finding.origin)
            for task in tasks[1:64]:
                self.host_map.learn(finding.origin._replace(task=task))
        finding.kind, finding.status, finding.fatal = Kind.EXIT, status, True
        self.findings.add(finding)

    def _add_error(self, finding: Finding, stream: _Stream, body: str, start: int) -> None:
        """Keep an error, marked by whether it ended its process or was only a warning."""
        warned = _WARNING.search(
            body, 0, start + 12 if start else _prefix_length(body)
        ) and not _FATAL_WARNING.search(body)
        raised = (_RAISED.match(body) and not warned) or (finding.kind is Kind.EXCEPTION and stream.traceback)
        if not raised and not finding.rule.custom:
            finding.tentative = bool(warned or (finding.kind is not Kind.LINK and _HANDLED.search(body)))
        if finding.kind is Kind.CORRUPT and self._loading_checkpoint():
            finding.kind = Kind.CHECKPOINT
        if not raised:
            self.findings.add(finding)
            return
        finding.tentative = stream.ignored or (stream.traceback is None and bool(_HANDLED.search(body)))
        finding.fatal = not (finding.tentative or stream.background)
        if finding.origin == NOWHERE and stream.traceback:
            finding.origin = stream.traceback
        if stream.chained and stream.raised and finding.kind is Kind.EXCEPTION:
            if stream.raised.kind is Kind.EXCEPTION:  # the last of a chain is the one that ended the process
                stream.raised.line, stream.raised.message = finding.line, finding.message
            elif stream.raised.kind in _SECONDARY:
                finding.kind = Kind.CRASH
        stream.raised = self.findings.add(finding)
        stream.traceback, stream.ignored, stream.chained = None, False, False
        stream.background = False

    def _loading_checkpoint(self) -> bool:
        saving = self.transfer is not None and self.transfer.kind is Kind.SAVING
        return not (self.training or saving or self._loaded or self._in_worker)


def _prefix_length(body: str) -> int:
    """Where a logger's own words end: at the name of an exception, or soon."""
    found = body.find("Error")
    return found if 0 <= found < 160 else 12


def _named(groups: dict[str, str]) -> tuple[Origin, ...]:
    if "host" in groups:
        return tuple(Origin(host=host) for host in expand(groups["host"])[:_MAX_NAMED])
    if "rank" in groups:  # a user's group may have caught something else, and then names nobody
        return tuple(Origin(rank=int(rank)) for rank in numbers(groups["rank"])[:_MAX_NAMED]) or (NOWHERE,)
    return ()
