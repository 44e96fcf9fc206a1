"""Tells an abort that the program caused, which is a software error, from one that may be its host's fault.

An assertion, an uncaught C++ exception and a library's own `abort()` all end in SIGABRT, and print a message
first. Only an abort with no message counts against the host.
"""

import re
from collections.abc import Sequence

from campaign.base.diagnosis import Cause, Diagnosis
from campaign.logs.blame import ABORTED, KILLED, SIGABRT, SIGKILL, FailureEvidence
from campaign.logs.kinds import PEER_ERRORS, Kind
from campaign.logs.summaries import make_diagnosis

_COMPLAINT = re.compile(
    r"(?i)\b(?:error|fail(?:ed|ure)?|invalid|illegal|unexpected|unsupported|inconsistent|corrupt\w*|cannot|"
    r"can't|could not|unable|mismatch\w*|overflow\w*|out of (?:range|bounds)|bad|bug|giving up|abort)\b"
)
_ROUTINE = re.compile(r"(?i)warn|\binfo\b|\bdebug\b|retry|\bloss\b|^\[?[WI]\d|\}$")
# What signal handlers, shells and launchers print after any abort: stack dumps and notices of the signal.
_SIGNAL_DUMP = re.compile(
    r"(?i)^(?:\s|$|frame #|exception raised from|(?:current )?thread 0x|extension modules|srun: |-{9})"
    r"|\baborted\b|sigabrt|closing signal|^\[[\w.-]+:\d+\] "
)


def own_abort(evidence: FailureEvidence, exit_code: int | None) -> Diagnosis | None:
    """The program aborted and said why. Device and fabric faults have their own kinds, and are not this."""
    death = evidence.lone_signal_exit()
    if (death and death.status == SIGKILL) or evidence.of(Kind.LIBRARY):
        return None
    aborts = [each for each in evidence.own_exits() if each.status == SIGABRT]
    if aborts or exit_code in ABORTED:
        messages = evidence.abort_messages(evidence.reporters(aborts))
    elif exit_code in KILLED:
        return None
    else:  # a launcher's exit code may hide the signal
        certain = {each.position for each in evidence.before_teardown(Kind.ABORT)}
        messages = [each for each in evidence.abort_messages(set()) if each.position in certain]
    if not messages:
        return None
    # A rank that has timed out or lost a route aborts too, often with a message of its own.
    if any(each.position < messages[0].position for each in evidence.of(*PEER_ERRORS)) and not death:
        return None
    return make_diagnosis("software", Cause.SOFTWARE, "The program aborted", [*messages, *aborts])


def closing_complaint(lines: Sequence[str]) -> str | None:
    """The last line that a process printed itself before it aborted, if that reads as an error."""
    line = next((line for line in reversed(lines) if not _SIGNAL_DUMP.search(line)), "")
    return line if _COMPLAINT.search(line) and not _ROUTINE.search(line) else None
