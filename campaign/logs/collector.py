"""Turns the lines that match a signature into findings, by reading each in its context.

The context is what the same process printed before: a traceback, a launcher's summary, a load or a save.
"""

import re
from dataclasses import dataclass, field

from campaign.logs.exits import REPORT_LINES, LauncherReport
from campaign.logs.findings import Finding, Findings, quote
from campaign.logs.floods import FloodSampler
from campaign.logs.kinds import ABORT_MESSAGES, ACTIVITY, Kind
from campaign.logs.labels import refine_origin, split_labels, subject_of
from campaign.logs.lines import readable
from campaign.logs.origin import NOWHERE, HostMap, Origin, expand, numbers
from campaign.logs.quotes import is_quoted
from campaign.logs.recent_steps import RecentSteps
from campaign.logs.samples import SampleTracker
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
_NESTED = re.compile(
    r"[\s|]*(?:[\w.]{1,120}(?:Error|Exception): |Traceback )"
)  # indented, but not source code
_WHAT = re.compile(r"\s*what\(\): ")
_BARE = re.compile(r"[\w.]{1,120}Error: ")
_TRACEBACK_LINES = 500
_SOURCE_CODE = re.compile(r"\s+(?:raise|except|assert|if|return|print|logger|warnings)\b[ (.]|\s*\++ \w")
# These libraries report their fatal errors at the level of a warning.
_FATAL_WARNING = re.compile(r"[NR]CCL WARN|kernel:|NVRM|\sWARNING worker\.py:\d+ -- ")
# A warning about a device that comes from its driver or runtime. Any other may be advice or history.
_RUNTIME_WARNING = re.compile(r"\.(?:cc|cpp|cu|h|hpp):\d+\]|(?:CUDA|HIP) (?:warning|initialization):")
_SECONDARY = (Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN)
# A victim's messages blame no host that a sample could know, and come in floods.
_NEVER_DOUBTED = (*ACTIVITY, *_SECONDARY)
_OWN_FAULTS = (Kind.DEVICE, Kind.UNUSABLE, Kind.FAULT, Kind.DETACHED)
_MAX_STREAMS = 20_000
_MAX_NAMED = 64


@dataclass(slots=True)
class _Stream:
    """What the process behind one label has been printing. Lines of many processes are interleaved."""

    traceback: Origin | None = None  # of a traceback that has not reached its exception yet
    relayed: tuple[Origin, ...] = ()  # whose traceback it is; DCP and Ray print those of other processes
    ignored: bool = False  # the next exception does not end the process
    background: bool = False  # the next exception ends only a thread
    chained: bool = False  # the next exception follows from `raised`
    raised: Finding | None = None  # the last exception
    abort: Finding | None = None  # an abort message that C++'s `what():` may still explain
    report: LauncherReport = field(default_factory=LauncherReport)


class FindingCollector:
    """Reads a log block by block, and keeps its findings and its last steps."""

    def __init__(self, table: SignatureTable, host_map: HostMap) -> None:
        self.host_map = host_map
        self.findings = Findings()
        self._samples = SampleTracker(host_map)
        self.recent_steps = RecentSteps(self._samples, host_map)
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
        self._samples.begin(block, self.findings.now)
        for start, end in self._table.sieve.spans(block):
            self._sampler.allowance -= 1
            done = self._follow_tracebacks(block, done, start)
            self._read_steps(block, done, end + 1)
            self._read_line(readable(block[start:end]), start)
            done = end + 1
        self._read_steps(block, self._follow_tracebacks(block, done, len(block)), len(block))
        if block is not whole:
            self.findings.mark_incomplete()

    def _follow_tracebacks(self, block: str, start: int, stop: int) -> int:
        """Read every line for a while, since an exception may have any name. Returns how far it got."""
        while self._lines_to_follow and start < stop:
            end = block.index("\n", start) + 1
            self._lines_to_follow -= 1
            self._read_steps(block, start, end)
            line = readable(block[start : end - 1])
            label, body = split_labels(line, self.host_map)
            stream = self._streams.get(label)
            if stream and stream.traceback and _ANY_EXCEPTION.regex.match(body):
                finding = Finding(Kind.EXCEPTION, _ANY_EXCEPTION, quote(line), quote(body), label)
                finding.in_sample = self._samples.covers(start, label, body)
                self._add_error(finding, stream, body, 0)
            start = end
        return start

    def _read_steps(self, block: str, start: int, end: int) -> None:
        for _ in range(self.recent_steps.read(block[start:end], start)):
            self.findings.step()
            self.transfer, self.training, self._in_worker = None, True, False
            self._streams.clear()
            self._lines_to_follow = 0

    def _match(self, line: str, body: str, stream: _Stream) -> tuple[Rule, re.Match[str], int] | None:
        """The signature that a line's own words match, and where in the body. Quoted text does not count."""
        words = body
        while (found := self._table.match(line, words)) and found[0].kind is not Kind.HARMLESS:
            rule, match = found
            start = max(0, match.start() - (len(match.string) - len(words)))
            if rule.custom:
                return rule, match, start
            if _SOURCE_CODE.match(body):
                return None
            if rule.kind in ACTIVITY:
                return rule, match, start
            if stream.traceback and body.startswith("    ") and not _NESTED.match(body):
                return None  # a line of source code
            position = rule.message_start(words, start)
            if not is_quoted(words, position):
                return rule, match, start
            line = words = words[:position]  # an exception may quote a data row
        return None

    def _read_line(self, line: str, place: int) -> None:
        """Read a line that may match a signature. `place` is where it starts in the block."""
        label, body = split_labels(line, self.host_map)
        stream = self._streams.get(label) or _Stream()
        found = self._match(line, body, stream)
        if not found:
            return
        rule, match, start = found
        groups = {name: text for name, text in match.groupdict().items() if text}
        origin = refine_origin(label, body, start, self.host_map)
        if "reporter" in groups:
            origin = origin._replace(host=groups["reporter"])
        self.host_map.learn(origin)
        self.host_map.tasks_are_nodes |= "elastic" in body or rule.kind is Kind.SUMMARY
        if len(self._streams) >= _MAX_STREAMS:
            self._streams.clear()
        self._streams[label] = stream
        if "address" in groups:
            self.host_map.learn_address(groups["address"], origin)
        finding = Finding(
            rule.kind, rule, quote(line, start + len(line) - len(body)), quote(body, start), origin
        )
        if not rule.custom and rule.kind not in _NEVER_DOUBTED:
            finding.in_sample = self._samples.covers(place, label, body)

        match rule.kind:
            case Kind.ADDRESS:
                self.host_map.learn_address(groups["host"], origin)
            case Kind.TRACEBACK:
                stream.traceback, self._lines_to_follow = origin, _TRACEBACK_LINES
                stream.relayed = _named(groups)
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
            case kind if kind in REPORT_LINES:
                if reported := stream.report.read(finding, groups, self.host_map):
                    self.findings.add(reported)
            case _:
                finding.named = _named(groups) or self._other_subject(finding, stream)
                self._add_error(finding, stream, body, start)

    def _other_subject(self, finding: Finding, stream: _Stream) -> tuple[Origin, ...]:
        """Whom a fault is about, when that is not simply whoever printed it."""
        if finding.kind not in _OWN_FAULTS or finding.rule.custom:
            return ()
        if stream.traceback and stream.relayed:
            return stream.relayed
        subject = subject_of(finding.origin, finding.message, self.host_map)
        return () if subject == finding.origin else (subject,)

    def _add_error(self, finding: Finding, stream: _Stream, body: str, start: int) -> None:
        """Keep an error, marked by whether it ended its process or was only a warning."""
        if finding.kind in ABORT_MESSAGES and (
            _RAISED.match(body) or (stream.traceback and _ANY_EXCEPTION.regex.match(body))
        ):
            finding.kind = Kind.EXCEPTION
        warned = _WARNING.search(
            body, 0, start + 12 if start else _prefix_length(body)
        ) and not _FATAL_WARNING.search(body)
        raised = (_RAISED.match(body) and not warned) or (finding.kind is Kind.EXCEPTION and stream.traceback)
        if not raised and not finding.rule.custom:
            finding.tentative = bool(warned or (finding.kind is not Kind.LINK and _HANDLED.search(body)))
        if finding.kind is Kind.CORRUPT and self._loading_checkpoint():
            finding.kind = Kind.CHECKPOINT
        if (
            warned
            and finding.kind is Kind.DEVICE
            and not (finding.rule.custom or _RUNTIME_WARNING.search(body))
        ):
            finding.named = (NOWHERE,)
        if not raised:
            kept = self.findings.add(finding)
            stream.abort = kept if finding.kind is Kind.ABORT else stream.abort
            return
        what = bool(_WHAT.match(body))
        if what and stream.abort:  # the exception's own message says more than "terminate called"
            stream.abort.kind, stream.abort = Kind.CRASH, None
        finding.traced = what or stream.traceback is not None
        finding.bare = not finding.traced and not finding.rule.custom and bool(_BARE.match(body))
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
        hosts = expand(groups["host"])
        if "alias" in groups:  # another name of the same host
            hosts.append(groups["alias"])
        return tuple(Origin(host=host) for host in hosts[:_MAX_NAMED])
    if "rank" in groups:  # a user's group may have caught something else, and then names nobody
        return tuple(Origin(rank=int(rank)) for rank in numbers(groups["rank"])[:_MAX_NAMED]) or (NOWHERE,)
    return ()
