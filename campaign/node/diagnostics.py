"""Log lines from node code that starts too often to import `logging`: shims and what they load."""

from __future__ import annotations

import os
import sys

LEVEL_VARIABLE = "CAMPAIGN_LOG_LEVEL"


def say(text: str) -> None:
    """Write a line to stderr, which leads to the job's log."""
    try:
        os.write(2, f"[campaign] {text}\n".encode(errors="replace"))
    except OSError:
        return  # there is nowhere left to report it


def debug(text: str) -> None:
    """For errors that are routine. Goes through `logging` in a process that has set it up."""
    if "campaign.node.threads" in sys.modules:
        import logging

        logging.getLogger("campaign.node").debug("%s", text)
    elif os.environ.get(LEVEL_VARIABLE, "").strip().lower() == "debug":
        say(text)


class ignoring:
    """Like `contextlib.suppress`, with a debug line that says what could not be done."""

    def __init__(self, what: str, *kinds: type[Exception]) -> None:
        self._what, self._kinds = what, kinds or (OSError,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        debug(f"Could not {self._what}: {error!r}")
        return True
