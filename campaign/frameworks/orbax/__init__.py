"""Orbax, with which JAX trainers such as MaxText save."""

import json
import logging
from pathlib import Path

from campaign.base.files import exists, read_if_there
from campaign.frameworks.protocol import CheckpointLayout, Completeness, Framework

_METADATA = "_CHECKPOINT_METADATA"
_SUCCESS = "commit_success.txt"

log = logging.getLogger(__name__)


class OrbaxLayout(CheckpointLayout):
    """`N/` or `PREFIX_N/` is whole once Orbax has noted its commit in it."""

    name_pattern = r"step_(\d+)"
    free_names = True

    def recognises(self, names: frozenset[str]) -> bool:
        return _METADATA in names or _SUCCESS in names

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        if exists(path / _SUCCESS):
            return Completeness(path / _SUCCESS)
        try:
            committed = json.loads(read_if_there(path / _METADATA) or "")["commit_timestamp_nsecs"]
        except (ValueError, KeyError, TypeError) as error:
            log.debug("%s gives no time of commit: %r", path / _METADATA, error)
            committed = None
        return Completeness(path / _METADATA, None if committed else f"its {_METADATA} notes no commit")


FRAMEWORK = Framework(OrbaxLayout())
