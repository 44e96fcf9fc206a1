"""Handles error messages that stand on lines of their own inside a generated sample or a prompt.

A title such as "Sample completion:" shows where a sample begins, but nothing shows where it ends, and a real
error may follow it. So a message below a title is marked as it is read (`is_below_title`), and counts only if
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
from campaign.logs.preceding import PrecedingText
from campaign.logs.quotes import TEXT_NAMES, TITLE, reports_failure

# A title that words follow, or nothing. "samples: 512" is a count, and "Sample: '...'" is complete.
_TITLE_LINE = re.compile(
    rf"(?i){TITLE}(?:[:>\]] *(?:[a-z<].*(?<!['\"}}\]]))?|:? *[=*#-]{{2,}})$|^(?:#+ *)?{TITLE}$"
    r"|^```\w*$|^(?:#+ *)?(?:input|output):$|<\|(?:im_start|start_header_id|user|assistant)\|>"
)
_END_LINE = re.compile(r"(?i)\bend(?: of)? (?:\w+ )?(?:sample|completion|response|generation)|</\w+>$")
_TIMESTAMP = re.compile(r".{0,40}?\d\d:\d\d:\d\d")

# These blame nobody, so it does little harm to believe them when the program did fail.
_BLAMELESS = (Kind.SOFTWARE, Kind.SHELL, Kind.EXCEPTION, Kind.CRASH, Kind.LIBRARY, *ABORT_MESSAGES)


def is_below_title(preceding: PrecedingText, place: int, label: Origin, body: str, host_map: HostMap) -> bool:
    """Whether a sample's title stands above the line at that place, with no step or pause between."""
    if not preceding.may_hold(_title_sieve(), place):
        return False
    above = preceding.since_pause(place)
    for begin, end in _title_sieve().spans(above, backwards=True):
        title_label, title = split_labels(readable(above[begin:end]), host_map)
        if not _may_be_one_process(title_label, label):
            continue
        if _END_LINE.search(title):
            return False
        if (found := _TITLE_LINE.search(title)) and not reports_failure(title[: found.start()]):
            # A logger stamps only the first line of a message, so the next stamp begins another.
            below = [*above[end:].split("\n"), body]
            return not (_TIMESTAMP.match(title) and any(map(_TIMESTAMP.match, below)))
    return False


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


@cache
def _title_sieve() -> Sieve:
    return Sieve([f"(?i-u:{'|'.join(TEXT_NAMES)}|input:|output:)", "```", r"<\|"])
