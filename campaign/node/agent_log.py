"""An agent's log lines, which go to its stderr and from there to the job's agents.log."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
from collections.abc import Iterator

from campaign.node import threads
from campaign.node.diagnostics import LEVEL_VARIABLE

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class _DeferredHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Formats and writes on a thread of its own, since both can wait for the disk and heartbeats must not."""

    def __init__(self) -> None:
        super().__init__()
        self.records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()

    def handle(self, record: logging.LogRecord) -> bool:
        self.records.put(record)
        return True

    def write_records(self) -> None:
        while record := self.records.get():
            self.emit(record)


@contextlib.contextmanager
def logging_to_stderr(host: str) -> Iterator[None]:
    handler, logger = _DeferredHandler(), logging.getLogger("campaign")
    handler.setFormatter(logging.Formatter(f"%(asctime)s {host}: %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(_LEVELS.get(os.environ.get(LEVEL_VARIABLE, "").strip().lower(), logging.INFO))
    logger.addHandler(handler)
    writer = threads.start_thread("agent's log", handler.write_records, restart=True)
    try:
        yield
    finally:
        threads.log_failures()
        logger.removeHandler(handler)
        handler.records.put(None)
        writer.join(0.5)
