"""Weighs an error by what its process printed before: is it a warning, handled, or the end of the process?"""

import re
from dataclasses import dataclass, field

from campaign.logs.exits import LauncherReport
from campaign.logs.findings import Finding, Findings
from campaign.logs.kinds import ABORT_MESSAGES, Kind
from campaign.logs.origin import NOWHERE, Origin
from campaign.logs.table import Rule

_WARNING = re.compile(r"\b(?:WARN(?:ING)?|[wW]arning|INFO|DEBUG)\b|Warning\b|^\[?W\d{0,4}[ \]]|\]\[[WID]\]")
_HANDLED = re.compile(
    r"(?i)\bretrying\b|\bwill (?:retry|try again)|\bwillRetry=1|\b(?:retry|attempt) \d+ ?(?:/|of) ?\d|"
    r"\bskipping\b|\bignor(?:ing|ed)\b|\bfalling back\b|\bcontinuing\b|\bnon-?fatal\b|\brecovered\b"
)
_RAISED = re.compile(
    r"(?:.{0,120}?\]:? ?)??\s*(?:[\w.]{1,120}(?:Error|Exception|Unreadable)|what\(\))(?::|$)"
)
ANY_EXCEPTION = Rule(
    Kind.EXCEPTION, r"(?:\w+\.)+[A-Z]\w+(?:: |$)|(?:[A-Z][a-z]+){2,}(?:: |$)|Exception\b", ()
)
_WHAT = re.compile(r"\s*what\(\): ")
_BARE = re.compile(r"[\w.]{1,120}Error: ")
# These libraries report their fatal errors at the level of a warning.
_FATAL_WARNING = re.compile(r"[NR]CCL WARN|kernel:|NVRM|\sWARNING worker\.py:\d+ -- ")
# A warning about a device that comes from its driver or runtime. Any other may be advice or history.
_RUNTIME_WARNING = re.compile(r"\.(?:cc|cpp|cu|h|hpp):\d+\]|(?:CUDA|HIP) (?:warning|initialization):")
# What follows from another process's failure, or from the end of the run.
SECONDARY = (Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN)


@dataclass(slots=True)
class ProcessStream:
    """What the process behind one label has been printing. Lines of many processes are interleaved."""

    traceback: Origin | None = None  # of a traceback that has not reached its exception yet
    relayed: tuple[Origin, ...] = ()  # whose traceback it is; DCP and Ray print those of other processes
    ignored: bool = False  # the next exception does not end the process
    background: bool = False  # the next exception ends only a thread
    chained: bool = False  # the next exception follows from `raised`
    raised: Finding | None = None  # the last exception
    abort: Finding | None = None  # an abort message that C++'s `what():` may still explain
    report: LauncherReport = field(default_factory=LauncherReport)

    def add_error(self, finding: Finding, body: str, start: int, findings: Findings) -> None:
        """Keep an error, marked by whether it ended its process or was only a warning."""
        if finding.kind in ABORT_MESSAGES and (
            _RAISED.match(body) or (self.traceback and ANY_EXCEPTION.regex.match(body))
        ):
            finding.kind = Kind.EXCEPTION
        warned = _WARNING.search(
            body, 0, start + 12 if start else _prefix_length(body)
        ) and not _FATAL_WARNING.search(body)
        raised = (_RAISED.match(body) and not warned) or (finding.kind is Kind.EXCEPTION and self.traceback)
        if not raised and not finding.rule.custom:
            finding.tentative = bool(warned or (finding.kind is not Kind.LINK and _HANDLED.search(body)))
        if (
            warned
            and finding.kind is Kind.DEVICE
            and not (finding.rule.custom or _RUNTIME_WARNING.search(body))
        ):
            finding.named = (NOWHERE,)
        if raised:
            self._add_exception(finding, body, findings)
        else:
            kept = findings.add(finding)
            self.abort = kept if finding.kind is Kind.ABORT else self.abort

    def _add_exception(self, finding: Finding, body: str, findings: Findings) -> None:
        what = bool(_WHAT.match(body))
        if what and self.abort:  # the exception's own message says more than "terminate called"
            self.abort.kind, self.abort = Kind.CRASH, None
        finding.traced = what or self.traceback is not None
        finding.bare = not finding.traced and not finding.rule.custom and bool(_BARE.match(body))
        finding.tentative = self.ignored or (self.traceback is None and bool(_HANDLED.search(body)))
        finding.fatal = not (finding.tentative or self.background)
        if finding.origin == NOWHERE and self.traceback:
            finding.origin = self.traceback
        if self.chained and self.raised and finding.kind is Kind.EXCEPTION:
            if self.raised.kind is Kind.EXCEPTION:  # the last of a chain is the one that ended the process
                self.raised.line, self.raised.message = finding.line, finding.message
            elif self.raised.kind in SECONDARY:
                finding.kind = Kind.CRASH
        self.raised = findings.add(finding)
        self.traceback, self.ignored, self.chained = None, False, False
        self.background = False


def _prefix_length(body: str) -> int:
    """Where a logger's own words end: at the name of an exception, or soon."""
    found = body.find("Error")
    return found if 0 <= found < 160 else 12
