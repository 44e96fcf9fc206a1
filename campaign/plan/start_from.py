"""Finds a `start_from` input that nothing would load, so that the stage would train from other weights."""

import logging
import re
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.plan.source_files import source_files
from campaign.spec.stage import START_FROM, Stage

_NAMES_IT = re.compile(rb"INPUT_START_FROM")
# Loose on purpose: a script may build the variable's name from its parts.
_MAY_READ_IT = re.compile(rb"CAMPAIGN_|START_FROM|(import|from) campaign\b")
_ONE_SCRIPT = re.compile(r"(?:python[\d.]*|bash|sh) +([\w./-]+\.(?:py|sh))(?: [^$`;|&\n]*)?")

log = logging.getLogger(__name__)


def check_start_from(stage: Stage, folder: Path) -> str | None:
    """Refuse a stage that cannot be reading it. Returns a warning if that is in doubt.

    It cannot if its command is one script in `folder`, and no source file there names any variable of ours.
    """
    if START_FROM not in stage.inputs or stage.adapter != "off":
        return None
    if _NAMES_IT.search(stage.model_dump_json(include={"command", "env"}).encode()):
        return None
    command = stage.command if isinstance(stage.command, str) else " ".join(stage.command or ())
    may_read = True
    try:
        if (script := _ONE_SCRIPT.fullmatch(command.strip())) and (file := folder / script[1]).is_file():
            if _NAMES_IT.search(file.read_bytes()):
                return None
            files = (file, *source_files(folder, None, ()))
            may_read = any(_MAY_READ_IT.search(each.read_bytes()) for each in files)
    except (OSError, BadInput) as error:
        log.debug("Cannot tell whether %s reads %s: %s", stage.name, START_FROM, error)
    problem = f"{stage.name}: with `adapter: off`, only its own code can load the input {START_FROM}"
    remedy = "have it read $CAMPAIGN_INPUT_START_FROM, or set `adapter: auto`"
    if not may_read:
        raise BadInput(f"{problem}, and nothing in the source reads it: {remedy}")
    return f"{problem}; if it does not yet, {remedy}"
