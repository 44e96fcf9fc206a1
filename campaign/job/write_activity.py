"""Whether the command is writing a checkpoint or an output, in whatever layout."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from campaign.checkpoints.series import TEMPORARY_NAME

LOOK_SECONDS = 1
MOST_ENTRIES = 2000  # in one look, so that a huge folder does not load the file system

_LOGS = re.compile(r"\.(log|out|err|txt|csv|jsonl)$|tfevents|^(logs?|wandb|tensorboard|tb)$")


class WriteActivity:
    """`settled` gives the checkpoints that are committed, which need no look."""

    def __init__(
        self,
        folders: Sequence[Path],
        settled: Callable[[], Collection[Path]] = tuple,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folders, self._settled, self._clock = folders, settled, clock
        self._known = self._survey()
        self._inherited = set(self._known)
        self._next_look = 0.0
        self._grew_at: float | None = None
        self.unfinished = False  # something new lies there under a temporary name

    def look(self) -> float | None:
        """When something was last seen to appear or change, if ever."""
        if (began := self._clock()) < self._next_look:
            return self._grew_at
        before, self._known = self._known, self._survey()
        now = self._clock()
        self._next_look = now + min(15, max(LOOK_SECONDS, 20 * (now - began)))
        if not self._known.items() <= before.items():
            self._grew_at = now
        new = self._known.keys() - self._inherited
        self.unfinished = any(TEMPORARY_NAME.search(os.path.basename(path)) for path in new)
        return self._grew_at

    def _survey(self) -> dict[str, tuple[int, int]]:
        settled = set(map(str, self._settled()))
        entries = (entry for folder in self._folders for entry in _walk(str(folder), settled))
        return dict(itertools.islice(entries, MOST_ENTRIES))


def _walk(folder: str, settled: Collection[str]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each entry with its size and time. Later steps come first. A folder's own time moves with its logs."""
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda each: (len(each.name), each.name), reverse=True):
            if entry.path in settled or _LOGS.search(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield entry.path, (0, 0)
                yield from _walk(entry.path, settled)
            else:
                with contextlib.suppress(OSError):
                    stat = entry.stat(follow_symlinks=False)
                    yield entry.path, (stat.st_size, stat.st_mtime_ns)
