"""A diagnosis with its evidence, for a stage's attempt or for any log."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from campaign.base.diagnosis import Cause
from campaign.base.disk import Record
from campaign.base.errors import BadInput
from campaign.base.text import encoding_of
from campaign.journal.state import State
from campaign.report.status import describe_attempt

_BLOCK = 1 << 20


def explain_log(path: Path, exit_code: int | None, hosts: Sequence[str], ranks_per_node: int) -> Record:
    from campaign.logs.reader import LogReader

    reader = LogReader(hosts, ranks_per_node)
    try:
        with open(path, "rb") as log:
            block = log.read(_BLOCK).removeprefix(codecs.BOM_UTF8)
            encoding = encoding_of(block[:4])
            decoder = None if encoding == "utf-8-sig" else codecs.getincrementaldecoder(encoding)("replace")
            while block:
                reader.feed(decoder.decode(block).encode() if decoder else block)
                block = log.read(_BLOCK)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    found = reader.diagnose(exit_code)
    return {
        "scope": found.scope,
        "blame": list(found.blame),
        "reason": found.reason,
        "evidence": list(found.evidence),
    }


def explain_attempt(state: State, stage: str, number: int | None) -> Record:
    state.running_stage(stage)
    attempts = state.history.stage(stage).attempts
    if number is not None:
        chosen = [attempt for attempt in attempts if attempt.number == number]
        if not chosen:
            raise BadInput(f"{stage} has had {len(attempts)} attempts, so there is no attempt {number}")
    else:
        incidents = [attempt for attempt in attempts if attempt.scope != "none"]
        # To reach the walltime with a new checkpoint is no failure.
        failures = [each for each in incidents if not (each.cause == Cause.WALLTIME and each.progressed)]
        chosen = failures or incidents or list(attempts)
    if not chosen:
        word, reason = state.status(stage)
        scope = "scheduler" if word == "failed" and state.slots(stage) else "none"
        return {
            "stage": stage,
            "scope": scope,
            "blame": [],
            "reason": reason or "It has not run yet.",
            "evidence": [],
        }
    attempt = chosen[-1]
    details = {"decision": attempt.decision, "evidence": list(attempt.evidence)}
    return {
        "stage": stage,
        **describe_attempt(attempt),
        **details,
        "log": str(state.run.log(stage, attempt.slot)),
    }
