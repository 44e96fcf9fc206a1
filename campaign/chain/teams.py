"""What changes when the jobs and files of a campaign belong to more than one user.

A teammate continues a campaign by submitting jobs of their own into the same chains. They cannot cancel the
other user's jobs, and need not: such a job sees a stop or its withdrawn slot, and leaves.
"""

import logging
import os
import pwd
import re
import shlex
import stat
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from campaign.base import clock
from campaign.base.errors import CampaignError
from campaign.base.files import entries_in, status_of
from campaign.base.permissions import is_forbidden
from campaign.journal.layout import RunDir
from campaign.journal.lease import newest_lease
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign_providers.clients import SCHEDULERS
from campaign_providers.jobs import JobInfo

OVERRUN_SECONDS = 900  # after its deadline, by which a scheduler has ended a job

_READ, _WRITE = os.R_OK, os.R_OK | os.W_OK
_SAVE = re.compile(r"[^.].*\d|\d")

Need = tuple[Path, int]  # a path, and the access to it that a job needs

log = logging.getLogger(__name__)


def other_user(path: Path) -> str | None:
    """The name of its owner, unless that is the user of this process."""
    status = status_of(path)
    if status is None or status.st_uid == os.getuid():
        return None
    try:
        return pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        log.debug("The user %d has no name here.", status.st_uid)
        return f"user {status.st_uid}"


def if_hidden(run: RunDir, slot: JobSlot, info: JobInfo) -> JobInfo:
    """Some sites hide a user's jobs from the others, so that they look ended or unknown.

    Such a job has ended only if the disk says so. Otherwise a teammate would start a second beside it.
    """
    is_unlisted = info.name is None and info.state in ("ended", "unknown")
    if not is_unlisted or slot.outcome in ("withdrawn", "lost") or not (user := other_user(slot.folder)):
        return info
    if info.state == "ended" and not SCHEDULERS.load(slot.intent["scheduler"]).hides_others_jobs():
        return info
    if _has_left(run, slot):
        return JobInfo(info.id, "ended")
    if info.state == "unknown":
        return info
    return replace(info, state="unknown", reason=f"it is {user}'s, and the scheduler does not show it to you")


def _has_left(run: RunDir, slot: JobSlot) -> bool:
    deadline = (slot.outcome_record or {}).get("deadline")
    if deadline and clock.now() > deadline + OVERRUN_SECONDS:
        return True
    if (newest_lease(run.leases(slot.stage)).slot or 0) > slot.number:
        return True
    return slot.number in State(run).history.stage(slot.stage).job_exits


def require_access(state: State) -> None:
    """Refuse to continue another user's campaign if our jobs could not resume it, or could not save."""
    run, stages = state.run, state.plans.stages
    made = [run.path, *(slot.folder for name in stages for slot in state.slots(name)[-1:])]
    if not any(map(other_user, made)):
        return
    for path, access in _needs(state):
        if is_forbidden(path, access):
            raise CampaignError(_refusal(run, path, access))


def warn_of_other_python(state: State) -> None:
    """`job_setup.py` puts this process's environment in the place of one that is closed to its user."""
    wanted = {version.submitter.python_env for version in state.plans.stages.values() if version.submitter}
    for folder in sorted(filter(None, wanted)):
        if is_forbidden(Path(folder, "bin"), os.X_OK):
            log.warning("You may not use the Python environment %s, so your jobs use %s.", folder, sys.prefix)


def _needs(state: State) -> Iterator[Need]:
    """Each folder comes before what it holds, so the first that is forbidden ends the walk."""
    run = state.run
    yield from _folder_and_those_in_it(run.path)
    for name, version in state.plans.stages.items():
        if state.status(name).state == "done":
            continue
        yield from _stage_needs(state, version)
        for source in version.stage.inputs.values():
            if parent := state.plans.stages.get(source.stage or ""):
                yield from _tree(run.outputs(parent.stage.name, parent.generation), _READ)
            elif source.kind == "path" and source.location:
                yield Path(source.location), _READ
    yield from _tree(run.held, _READ)


def _stage_needs(state: State, version: StageVersion) -> Iterator[Need]:
    run, name = state.run, version.stage.name
    yield from _folder_and_those_in_it(run.stage(name))
    yield from ((slot.folder, _WRITE) for slot in state.slots(name) if slot.ending is None)
    lease = newest_lease(run.leases(name))
    yield from ((lease.folder, _WRITE), (lease.staging, _WRITE), (run.path / version.workdir, _READ))
    if os.path.isabs(version.stage.site.python or ""):
        yield Path(version.stage.site.python or ""), os.X_OK
    yield (folder := run.checkpoint_folder(version)), _WRITE
    saves = set(state.history.generation(version).checkpoints.values())
    # A job that was killed may have left one that it had not committed.
    saves.update(entry.name for entry in entries_in(folder) if entry.is_dir() and _SAVE.fullmatch(entry.name))
    for checkpoint in sorted(saves):
        yield from _tree(folder / checkpoint, _WRITE)  # to resume from, and later to prune


def _folder_and_those_in_it(folder: Path) -> Iterator[Need]:
    yield folder, _WRITE
    yield from (
        (Path(each.path), _WRITE) for each in entries_in(folder) if each.is_dir(follow_symlinks=False)
    )


def _tree(path: Path, folder_access: int) -> Iterator[Need]:
    is_folder = os.path.isdir(path)
    yield path, folder_access if is_folder else _READ
    for entry in entries_in(path) if is_folder else ():
        if entry.is_dir(follow_symlinks=False):
            yield from _tree(Path(entry.path), folder_access)
        else:
            yield Path(entry.path), _READ


def _refusal(run: RunDir, path: Path, access: int) -> str:
    visible = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
    owner = other_user(visible) or "you"
    verb = "write to" if access & os.W_OK else "read"
    said = f"you cannot continue {run.name}, because you may not {verb} {path}, which belongs to {owner}."
    if not path.is_relative_to(run.path):
        return f"{said} Have it opened to you, or change the campaign file and use --update."
    if run.path.stat().st_gid not in (os.getegid(), *os.getgroups()):
        return f"{said} You are not in the group of {run.path}; its owner can change that with chgrp -R."
    if path != run.path and not run.umask & stat.S_IWGRP:
        return f"{said} Its owner can open it to the group with chmod."
    return (
        f"{said} Its owner can share the campaign with the group of {run.path}: "
        f"chmod -R g+w {shlex.quote(str(run.path))}"
    )
