"""Handles error messages that stand on lines of their own inside a generated sample or a prompt.

A title such as "Sample completion:" shows where a sample begins, but nothing shows where it ends, and a real
error may follow it. So a message below a title is marked as it is read (`SampleTracker`), and counts only if
the end of the run bears it out (`without_sample_text`).
"""

import re
from collections.abc import Sequence
from functools import cache

from campaign.base.diagnosis import IDLE_WATCHDOG, NOT_FINISHED
from campaign.logs.blame import ABORTED, KILLED
from campaign.logs.findings import Finding
from campaign.logs.kinds import ABORT_MESSAGES, PEER_ERRORS, SCHEDULER_NOTICES, Kind
from campaign.logs.labels import split_labels
from campaign.logs.lines import Sieve, readable
from campaign.logs.origin import HostMap, Origin
from campaign.logs.quotes import TEXT_NAMES, TITLE, reports_failure
from campaign.logs.steps import hints, parse

_LONGEST_SAMPLE = 8000  # characters
_PAUSE_SECONDS = 2  # a sample is printed in one go, so what comes after a pause is no part of it

# A title that words follow, or nothing. "samples: 512" is a count, and "Sample: '...'" is complete.
_TITLE_LINE = re.compile(
    rf"(?i){TITLE}(?:[:>\]] *(?:[a-z<].*(?<!['\"}}\]]))?|:? *[=*#-]{{2,}})$|^(?:#+ *)?{TITLE}$|^```\w*$"
)
_END_LINE = re.compile(r"(?i)\bend(?: of)? (?:\w+ )?(?:sample|completion|response|generation)|</\w+>$")
_TIMESTAMP = re.compile(r".{0,40}?\d\d:\d\d:\d\d")

# These blame nobody, so it does little harm to believe them when the program did fail.
_BLAMELESS = (Kind.SOFTWARE, Kind.SHELL, Kind.EXCEPTION, Kind.CRASH, Kind.LIBRARY, *ABORT_MESSAGES)


class SampleTracker:
    """Keeps the end of the log, and looks back for a title only when asked, so healthy lines cost nothing."""

    def __init__(self, host_map: HostMap) -> None:
        self._host_map = host_map
        self._earlier = ""  # the text before the block
        self._block = ""
        self._time = 0.0

    def begin(self, block: str, now: float) -> None:
        """Take the next block of lines, which came at the time `now`."""
        self._earlier = self._above(len(self._block))
        if now - self._time > _PAUSE_SECONDS:
            # Keep only a title on the last line: its sample may have been slow to generate.
            last_line = self._earlier[self._earlier.rfind("\n", 0, -1) + 1 :]
            self._earlier = last_line if readable(last_line).endswith(":") else ""
        self._block, self._time = block, now

    def covers(self, start: int, label: Origin, body: str) -> bool:
        """Whether the line at this place in the block is below a sample's title, with no step between."""
        above = self._above(start)
        titles, steps = _sieves()
        last_step = next(
            (end for begin, end in steps.spans(above, backwards=True) if _is_step(above[begin:end])), -1
        )
        above = above[last_step + 1 :]
        for begin, end in titles.spans(above, backwards=True):
            title_label, title = split_labels(readable(above[begin:end]), self._host_map)
            if not _may_be_one_process(title_label, label):
                continue
            if _END_LINE.search(title):
                return False
            if (found := _TITLE_LINE.search(title)) and not reports_failure(title[: found.start()]):
                # A logger stamps only the first line of a message, so the next stamp begins another.
                below = [*above[end:].split("\n"), body]
                return not (_TIMESTAMP.match(title) and any(map(_TIMESTAMP.match, below)))
        return False

    def _above(self, start: int) -> str:
        if start >= _LONGEST_SAMPLE:
            return self._block[start - _LONGEST_SAMPLE : start]
        return (self._earlier + self._block[:start])[-_LONGEST_SAMPLE:]


def without_sample_text(findings: Sequence[Finding], exit_code: int | None) -> list[Finding]:
    """The findings, less those that may be a sample's text and that the end of the run does not bear out."""
    endings = {exit_code, *(each.status for each in findings if each.kind is Kind.EXIT)}
    clean = exit_code in (0, NOT_FINISHED)
    failed_by_itself = not clean and bool(endings - {None, *KILLED})
    aborted = not clean and not endings.isdisjoint(ABORTED)

    # A process that raised an exception later was not ended by an earlier one.
    raised = [each for each in findings if each.traced and each.fatal and each.kind is not Kind.CRASH]
    own_errors = [each for each in raised if each.kind not in PEER_ERRORS]
    last_of_process = {_process(each.origin): each for each in raised}
    last_own_of_origin = {each.origin: each for each in own_errors}

    def follows(later: Finding | None, finding: Finding) -> bool:
        return later is not None and later.position > finding.position and later.rule is not finding.rule

    def counts(finding: Finding) -> bool:
        if not finding.in_sample:
            # Python prints a traceback above a real exception. Without one, a sample may lack a title.
            return not (finding.bare and follows(last_own_of_origin.get(finding.origin), finding))
        if clean or (own_errors and follows(own_errors[-1], finding)):
            return False
        if finding.kind in (Kind.EXIT, *SCHEDULER_NOTICES):
            return exit_code != IDLE_WATCHDOG
        if finding.kind in (Kind.DEAD, Kind.AWAITED):  # the others then fail, or the launcher ends them
            return findings[-1].kind is not finding.kind or aborted
        if finding.origin.rank is None and follows(last_of_process.get(_process(finding.origin)), finding):
            return False
        if finding.traced or finding.kind in _BLAMELESS:
            return failed_by_itself
        return finding.kind is Kind.FAULT and aborted

    return [each for each in findings if counts(each)]


def _process(origin: Origin) -> Origin:
    """The origin without the `[rank9]:` that torch adds to tracebacks, and not to other lines."""
    return origin._replace(rank=None)


def _may_be_one_process(title: Origin, line: Origin) -> bool:
    """Labels that only the line has may be part of the sample."""
    return all(ours is None or ours == theirs for ours, theirs in zip(title, line, strict=True))


def _is_step(line: str) -> bool:
    line = readable(line)
    return parse(line) is not None and not _TITLE_LINE.search(line)


@cache
def _sieves() -> tuple[Sieve, Sieve]:
    return Sieve([f"(?i-u:{'|'.join(TEXT_NAMES)})", "```"]), Sieve(hints())
