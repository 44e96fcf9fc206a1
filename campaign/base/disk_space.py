"""Waiting out a full disk. Without space a job can record nothing, not even that it has failed."""

import logging
import threading
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import discard, scratch_name
from campaign.base.storage import is_full

LONGEST_WAIT_SECONDS = 300
LEAST_BYTES = 256 << 10

log = logging.getLogger(__name__)


def _has_space(folder: Path) -> bool:
    trial = scratch_name(folder / "space")
    try:
        trial.write_bytes(bytes(LEAST_BYTES))
    except OSError as error:
        log.debug("Cannot write in %s: %s", folder, error)
        return not is_full(error)
    finally:
        discard(trial)
    return True


def wait_for_disk_space(folder: Path, signalled: threading.Event) -> None:
    """Returns once a small file fits in `folder`, the job is signalled, or the wait has lasted too long."""
    began, pause = clock.monotonic(), 0.25
    while not _has_space(folder):
        pause = min(2 * pause, 10)
        if clock.monotonic() - began > LONGEST_WAIT_SECONDS or clock.wait(signalled, pause):
            return
    if pause > 0.25:
        log.info("The disk was full for %.0f s.", clock.monotonic() - began)
