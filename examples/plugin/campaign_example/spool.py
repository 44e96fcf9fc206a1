"""A job's files in the spool folder, which the client and the job's runner share."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any


class SpooledJob:
    """A folder of small JSON files: `request`, then `allocation` once it runs, and `end`.

    Clients add `exclude`, `release` and `cancel`. The runner holds a lock on `lock` while it lives.
    """

    def __init__(self, spool: Path, job: str) -> None:
        self.id = job
        self.folder = spool / job

    def read(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            return json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            return None

    def write(self, name: str, value: Any) -> None:
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / name)

    def is_live(self) -> bool:
        """Whether it is queued or running."""
        try:
            with (self.folder / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return self.read("end") is None
        except FileNotFoundError:
            return False
        return False
