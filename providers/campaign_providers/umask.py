"""Reads the umask, which a job is to share with its submitter."""

import logging
import os
from pathlib import Path

from campaign_providers.tolerance import tolerating

log = logging.getLogger(__name__)


def own_umask() -> int:
    """Linux tells it. Elsewhere it has to be set to be read, and is then briefly the strictest."""
    with tolerating(log, "read the umask from /proc", OSError, IndexError, ValueError):
        return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
