"""Hashes this node's share of a checkpoint, in a process that has the hash library, which an agent lacks."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from campaign.node.messages import HashRequest

log = logging.getLogger(__name__)


def hash_parts(host: str, request: HashRequest) -> list[str] | None:
    """None if this node cannot read them now. The supervisor then asks another."""
    worker = subprocess.run(
        [sys.executable, "-P", "-m", "campaign.artifacts.hash_worker"],
        input=json.dumps(request["parts"]),
        env={**os.environ, "CAMPAIGN_HOST": host},
        cwd=os.sep,
        capture_output=True,
        text=True,
    )
    if worker.returncode:
        log.info("Could not hash a checkpoint's files: %s", worker.stderr.strip().rpartition("\n")[2])
        return None
    hashes: list[str] = json.loads(worker.stdout.splitlines()[-1])
    return hashes
