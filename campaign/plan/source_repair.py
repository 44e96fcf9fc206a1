"""Puts back what a purge has taken from a frozen copy, from originals that still have the frozen hashes."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from campaign.base.disk import Record, discard, make_folder, read_record, rename, scratch_name, write_record
from campaign.base.errors import BadInput, CampaignError
from campaign.base.files import exists, files_under, is_file, names_in, status_of
from campaign.base.permissions import is_forbidden
from campaign.base.storage import may_pass, retrying
from campaign.chain.teams import other_user
from campaign.checkpoints.removal import move_aside
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.plan.source_files import LARGEST_FILE, is_code
from campaign.plan.source_snapshot import (
    CONTENTS,
    SourceSnapshot,
    copy_source_file,
    hash_files,
    link_rest,
    make_link,
)

REMEDY = "`campaign run FILE --update` freezes the source as it is now, and keeps the checkpoints"

_MOST_NAMES = 6

log = logging.getLogger(__name__)


@dataclass
class SourceRepair:
    """What was found in one frozen copy. The lists hold paths inside it."""

    restored: list[str] = field(default_factory=list)
    beyond_repair: list[str] = field(default_factory=list)  # gone or damaged, and the original has changed
    rewritten: list[str] = field(default_factory=list)  # no code, and perhaps written by a command
    unlisted: bool = False  # the list of its files is lost, and cannot be worked out

    def lines(self) -> Iterator[str]:
        if self.restored:
            yield f"Restored {_listing(self.restored)} in the frozen source, from the unchanged original."
        if self.beyond_repair:
            yield (
                f"The frozen copy of {_listing(self.beyond_repair)} is gone or damaged, and the original has "
                f"changed since: put the old version back, or {REMEDY}."
            )
        if self.rewritten:
            yield (
                f"The frozen copy of {_listing(self.rewritten)} has changed. It is left, since a command may "
                "have written it: delete it to have it restored."
            )
        if self.unlisted:
            yield f"The frozen source has lost its {CONTENTS}, so it cannot be checked: {REMEDY}."


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def repair_sources(state: State, present: SourceSnapshot | None = None) -> list[SourceRepair]:
    """Check the copies that stages may still run in. `present` is the source as it is now, if it was read."""
    copies = {
        version.source: version
        for name, version in state.plans.stages.items()
        if version.source and (present or state.status(name).state != "done")
    }
    repairs = []
    for version in copies.values():
        try:
            repairs.append(repair_source(state.run, version, present, read=True))
        except PermissionError as error:  # a teammate's
            log.debug("Cannot check the frozen source %s: %s", version.source, error)
    return repairs


def require_code(repairs: list[SourceRepair]) -> None:
    """Refuse to queue jobs that would miss some of their code."""
    for repair in repairs:
        if code := [name for name in repair.beyond_repair if is_code(Path(name))]:
            raise BadInput(next(SourceRepair(beyond_repair=code).lines()))


def prepare_source(run: RunDir, version: StageVersion) -> None:
    """Before an attempt: restore what is missing, and link the data that has arrived since the freeze."""
    if version.source:
        for line in repair_source(run, version, None, read=False).lines():
            log.warning("%s", line)


@retrying
def repair_source(
    run: RunDir, version: StageVersion, present: SourceSnapshot | None, read: bool
) -> SourceRepair:
    """Without `read`, it only looks for missing files, which takes one listing of each folder."""
    top, copy, original = (
        run.sources / (version.source or ""),
        run.path / version.workdir,
        Path(version.folder),
    )
    make_folder(copy)
    contents = _read_contents(top) or _recover_contents(top, copy, original, present)
    if contents is None:  # so there is no telling a purged file from new data, and nothing is linked
        return SourceRepair(unlisted=True)
    repair, hashes = SourceRepair(), contents["files"]
    frozen_files = {copy / name for name in hashes}
    if other_user(top):  # whose private files stay so
        hashes = {name: each for name, each in hashes.items() if not is_forbidden(copy / name)}
    listings = {folder: names_in(copy / folder) for folder in {Path(name).parent for name in hashes}}
    there = {name for name in hashes if Path(name).name in listings[Path(name).parent]}
    if read:
        there = {name for name in there if is_file(copy / name) and not (copy / name).is_symlink()}
    found = hash_files(copy, there) if read else {name: hashes[name] for name in there}
    for name in (name for name, frozen in hashes.items() if found.get(name) != frozen):
        if name in there and not is_code(Path(name)) and (copy / name).stat().st_size:
            repair.rewritten.append(name)
        elif _restore(original, copy, name, hashes[name], set_aside=top / "damaged"):
            repair.restored.append(name)
        else:
            repair.beyond_repair.append(name)
    _restore_links(top, contents.get("links", {}))
    link_rest(original, copy, run.path, code_too=False, never=frozen_files)
    return repair


def _restore_links(top: Path, links: dict[str, str]) -> None:
    if other_user(top):
        links = {name: target for name, target in links.items() if not is_forbidden(top / name)}
    listings = {folder: names_in(folder) for folder in {(top / name).parent for name in links}}
    for name, target in links.items():
        place = top / name
        if place.name not in listings[place.parent] and exists(Path(target)):
            make_folder(place.parent)
            make_link(place, Path(target))


def _read_contents(top: Path) -> Record | None:
    try:
        return read_record(top / CONTENTS)
    except CampaignError as error:
        log.debug("Taking it for lost: %s", error)
        return None


def _recover_contents(top: Path, copy: Path, original: Path, present: SourceSnapshot | None) -> Record | None:
    """A copy is named after the hash of its list of files, which proves a list that is worked out again."""
    for hashes in _likely_hashes(copy, original, present):
        for ordered in (hashes, dict(sorted(hashes.items(), key=lambda item: Path(item[0]).parts))):
            if top.name.startswith(SourceSnapshot(original, ordered).digest):
                write_record(top / CONTENTS, contents := {"folder": str(original), "files": ordered})
                return contents
    return None


def _likely_hashes(copy: Path, original: Path, present: SourceSnapshot | None) -> Iterator[dict[str, str]]:
    files = (file for file in files_under(copy) if not file.is_symlink() and "__pycache__" not in file.parts)
    left = [file.relative_to(copy).as_posix() for file in files]
    try:
        now = (present or SourceSnapshot.read(original, None, ())).hashes
    except (BadInput, FileNotFoundError) as error:
        log.debug("Cannot read the source in %s: %s", original, error)
        now = {}
    yield now
    # Commands leave their own files in the copy, which may be large.
    yield now | hash_files(copy, [name for name in left if name in now or is_code(Path(name))])
    yield hash_files(copy, [name for name in left if (copy / name).stat().st_size <= LARGEST_FILE])


def _restore(original: Path, copy: Path, name: str, frozen_hash: str, set_aside: Path) -> bool:
    """The new copy is hashed before it takes its place, since the original may be changing."""
    scratch = scratch_name(Path(name))
    try:
        copy_source_file(original, copy, name, scratch)
        if hash_files(copy, [str(scratch)]) != {str(scratch): frozen_hash}:
            return False
        if status_of(copy / name, follow_symlinks=False):
            move_aside(copy / name, set_aside)
        rename(copy / scratch, copy / name)
    except OSError as error:
        if may_pass(error):
            raise
        log.debug("Cannot restore %s: %s", name, error)
        return False
    finally:
        discard(copy / scratch)
    return True
