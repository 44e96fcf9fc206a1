"""Sitting out a full disk. Without room a job can record nothing, not even that it has failed."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable
from pathlib import Path

from campaign.base.disk import scratch_name

PATIENCE_SECONDS = 300
LEAST_BYTES = 256 << 10


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _has_room(folder: Path) -> bool:
    probe = scratch_name(folder / "room")
    try:
        probe.write_bytes(bytes(LEAST_BYTES))
    except OSError as error:
        return not is_full(error)
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    return True


def wait_for_disk_space(
    folder: Path, note: Callable[[str], None], signalled: threading.Event, patience: float = PATIENCE_SECONDS
) -> None:
    began, pause = time.monotonic(), 0.25
    while not _has_room(folder):
        if time.monotonic() - began > patience or signalled.wait(pause := min(2 * pause, 10)):
            return
    if pause > 0.25:
        note(f"The disk was full for {time.monotonic() - began:.0f} s.")
