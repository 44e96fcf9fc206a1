"""The file that gives a checkpoint's step, since Accelerate stores none. The layout reads it too."""

from __future__ import annotations

import json
import os
import re

STEP_FILE = "campaign_step.json"
_VERSION = 1
_STEP_NAME = re.compile(r"(?:.*(?:step|iter)[-_]?|checkpoint-)(\d+)")


def step_in_name(path: str | os.PathLike[str]) -> int | None:
    """Of `step_500` or `checkpoint-500`. The numbers of `checkpoint_3` and `epoch_3` are no steps."""
    match = _STEP_NAME.fullmatch(os.path.basename(os.path.normpath(path)))
    return int(match[1]) if match else None


def write_step(folder: str, step: int | None, owner: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, STEP_FILE), "w") as file:
        json.dump({"version": _VERSION, "step": step, "stage": owner}, file)


def parse_step(text: str | None) -> tuple[int | None, str | None]:
    """The step and the stage that saved it. A file that is missing or torn gives neither."""
    try:
        record = json.loads(text or "")
        step, owner = record["step"], record["stage"]
    except (ValueError, KeyError, TypeError):
        return None, None
    return (step, owner) if isinstance(step, int) and step >= 0 else (None, owner)
