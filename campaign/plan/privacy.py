"""Closes a run directory to those who cannot read the campaign's definition.

Its `env` values, commands and arguments end up in plans, job scripts, manifests, logs and reports. One mode
on the directory guards them all, whichever program writes them.
"""

import stat
import sys
from pathlib import Path

from campaign.base.permissions import allowed_bits
from campaign.journal.layout import RunDir
from campaign.plan.diff import NewPlan


def restrict_run_directory(run: RunDir, new_plan: NewPlan) -> list[str]:
    """Returns what to tell the user. It never opens the directory to anybody."""
    definition = _definition(new_plan)
    mode = stat.S_IMODE(run.path.stat().st_mode)
    allowed = allowed_bits(definition, run.path) & allowed_bits(new_plan.source.folder, run.path)
    denied = mode & ~allowed & (stat.S_IRWXG | stat.S_IRWXO)
    if not denied:
        return []
    who = "other users" if denied & stat.S_IRWXG else "users outside its group"
    try:
        run.path.chmod(mode & ~denied)
    except PermissionError as error:  # a teammate's, or on a file system without modes
        return [f"warning: {run.path} is open to {who}, who cannot read {definition}: {error.strerror}."]
    return [f"Closed {run.path} to {who}, since they cannot read {definition}."]


def _definition(new_plan: NewPlan) -> Path:
    """The campaign file, or the script that defines the stages, or else their folder."""
    folder, script = new_plan.source.folder, getattr(sys.modules["__main__"], "__file__", None)
    if new_plan.own_file and (folder / new_plan.own_file).exists():
        return folder / new_plan.own_file
    if script and Path(script).resolve().is_relative_to(folder) and Path(script).exists():
        return Path(script)
    return folder
