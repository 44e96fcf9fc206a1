"""The job's deadline, as a trainer sees it."""

from __future__ import annotations

import os
from pathlib import Path

from .link import debug


def deadline_at_start() -> float | None:
    """Epoch seconds, as they stood when the attempt began. None outside a job."""
    return float(os.environ.get("CAMPAIGN_DEADLINE") or 0) or None


def current_deadline() -> float | None:
    """The job writes a file if its time limit moves. This reads the disk, so ask only when it matters."""
    if path := os.environ.get("CAMPAIGN_DEADLINE_FILE"):
        try:
            return float(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            debug(f"The deadline is not known to have moved: {error!r}")
    return deadline_at_start()
