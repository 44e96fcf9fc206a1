"""Whether the command is writing a checkpoint or an output, in whatever layout."""

import itertools
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from campaign.base import clock
from campaign.base.files import entries_in, status_of
from campaign.base.storage import optional
from campaign.checkpoints.removal import COPIES_FOLDER, SET_ASIDE_FOLDER
from campaign.checkpoints.series import TEMPORARY_NAME

POLL_SECONDS = 1
MOST_ENTRIES = 2000  # in one poll, so that a huge folder does not load the file system

_LOGS = re.compile(r"\.(log|out|err|txt|csv|jsonl)$|tfevents|^(logs?|wandb|tensorboard|tb)$")


class WriteActivity:
    """Compares the sizes and times of the files under some folders from one poll to the next.

    `skipped` gives the paths that need no look, such as committed checkpoints. Each of `places` is a
    file or a folder.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        skipped: Callable[[], Collection[str]] = tuple,
        places: Sequence[Path] = (),
    ) -> None:
        self._folders, self._skipped, self._places = [*folders, *places], skipped, places
        self._known: dict[str, tuple[int, int]] | None = self._list()
        self._inherited = set(self._known)
        self._next_poll = 0.0
        self.grew_at: float | None = None  # when something was last seen to appear or change
        self.unfinished = False  # something new lies there under a temporary name

    def poll(self, urgent: bool = True) -> None:
        """Look, unless it is too soon. Looks are 5 s apart, 1 s if `urgent`, or more in a large folder."""
        if (began := clock.monotonic()) < self._next_poll:
            return
        before, known = self._known, self._list()
        now = clock.monotonic()
        least = POLL_SECONDS if urgent else max(5 * POLL_SECONDS, len(known) / 5)
        self._known, self._next_poll = known, now + min(15, max(least, 20 * (now - began)))
        if before is not None and not known.items() <= before.items():
            self.grew_at = now
        new = known.keys() - self._inherited
        self.unfinished = any(TEMPORARY_NAME.search(os.path.basename(path)) for path in new)

    def suspend(self) -> None:
        """Forget the last poll, since what changes until the next one cannot be dated."""
        self._known, self.unfinished = None, False

    def _list(self) -> dict[str, tuple[int, int]]:
        skipped = set(self._skipped())
        entries = (entry for folder in self._folders for entry in _walk(folder, skipped))
        return dict(itertools.islice(itertools.chain(_files_among(self._places), entries), MOST_ENTRIES))


def _files_among(paths: Sequence[Path]) -> Iterator[tuple[str, tuple[int, int]]]:
    for path in paths:
        status = None
        with optional(f"look at {path}"):
            status = status_of(path)
        if status and stat.S_ISREG(status.st_mode):
            yield str(path), (status.st_size, status.st_mtime_ns)


def _walk(folder: Path, skipped: Collection[str]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each entry with its size and time. Later steps come first. A folder's own time moves with its logs."""
    entries = []
    with optional(f"list {folder}"):
        entries = [entry for entry in entries_in(folder) if entry.path not in skipped]
    for entry in sorted(entries, key=lambda each: (len(each.name), each.name), reverse=True):
        if _LOGS.search(entry.name) or entry.name in (SET_ASIDE_FOLDER, COPIES_FOLDER):
            continue
        status = None
        with optional(f"look at {entry.path}"):
            status = entry.stat(follow_symlinks=False)
        if status and stat.S_ISDIR(status.st_mode):
            yield entry.path, (0, 0)
            yield from _walk(Path(entry.path), skipped)
        elif status:
            yield entry.path, (status.st_size, status.st_mtime_ns)
