"""Reports a NaN or a rejected checkpoint to the job's loss guard, as files in `CAMPAIGN_FAULTS`.

It also reads the ranges of steps that the guard wants replayed or skipped.
"""

import os
import re
import socket
from pathlib import Path

from campaign.base.disk import Record, write_record
from campaign.base.errors import BadInput
from campaign.base.storage import optional


def guard_is_off() -> bool:
    return os.environ.get("CAMPAIGN_FAULTS") == ""


def this_host() -> str:
    return os.environ.get("CAMPAIGN_HOST") or socket.gethostname()


def report_origin(step: int, rank: int, host: str) -> None:
    """A value went bad on this rank by itself, and not by way of another's."""
    _write(f"{step}-{rank}.json", {"step": step, "host": host})


def report_rejection(step: int, trusted: int, reason: str) -> None:
    """The checkpoint of `step` failed its probe, and that of `trusted` was the last to pass."""
    _write("refused", {"step": step, "trusted": trusted, "reason": reason})


def offer_replay() -> None:
    """Tell the job that this trainer follows `CAMPAIGN_REPLAY` and `CAMPAIGN_SKIP`."""
    _write("replays", {})


def steps_to_replay() -> list[range]:
    return _spans("CAMPAIGN_REPLAY")


def steps_to_skip() -> list[range]:
    return _spans("CAMPAIGN_SKIP")


def _spans(variable: str) -> list[range]:
    value, spans = os.environ.get(variable, ""), []
    for text in filter(str.strip, value.split(",")):
        found = re.fullmatch(r"\s*([0-9]{1,18})-([0-9]{1,18})\s*", text)
        if not found:
            raise BadInput(f"{variable} is {value!r}, not first and last steps such as 120-125,300-300")
        spans.append(range(int(found[1]), int(found[2]) + 1))
    return spans


def _write(name: str, record: Record) -> None:
    """A disk that fails must not hide the fault itself, which the log still shows."""
    if folder := os.environ.get("CAMPAIGN_FAULTS"):
        with optional(f"write {name} for the loss guard"):
            write_record(Path(folder, name), record)
