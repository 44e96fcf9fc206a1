"""Makes a stage's own working folder, as a mirror of the shared one, before each of its attempts.

Folders are made anew and small files are copied, so that what the command writes stays here. Large files,
the user's data and whatever exceeds a fixed count are linked, so the cost does not grow with the source.
Checkpoints and the places of the stage's outputs are left out, or its script would take them for its own.
"""

import collections
import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from campaign.artifacts.types import is_weights
from campaign.base.disk import (
    Record,
    copy,
    discard,
    make_folder,
    read_record,
    remove,
    rename,
    scratch_name,
    write_record,
)
from campaign.base.errors import CampaignError
from campaign.base.files import entries_in, is_folder, names_in, status_of
from campaign.base.permissions import mode_of_copy
from campaign.base.storage import retrying
from campaign.chain.environment import shared_workdir
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.removal import SET_ASIDE_FOLDER
from campaign.plan.source_files import DATA_FOLDER_ENTRIES, LARGEST_FILE, is_code
from campaign.plan.source_snapshot import CONTENTS, ROOT
from campaign.spec.places import relative_places

MOST_ENTRIES = 500  # mirrored one by one, the shallowest first: so many of the source, and of all else

_COPIES = "copies.json"
_NUMBERED_SAVE = r"(.*[-_])?(checkpoint|ckpt|step|iter|epoch)[-_=]?\d+.*"
_SAVED_FOLDER = re.compile(rf"{_NUMBERED_SAVE}|(checkpoint[-_])?(last|latest)(\.ckpt)?")
_SAVED_FILE = re.compile(rf"{_NUMBERED_SAVE}|.*(ckpt|checkpoint).*|(last|latest)\b.*")
_POINTER = re.compile(r"latest(_universal|_checkpointed_iteration\.txt|_train_state\.pt)?")

log = logging.getLogger(__name__)


def prepare_own_folder(run: StageRun) -> None:
    """Call it once the shared folder is repaired. Nothing that the command has written is replaced."""
    if run.version.own_folder:
        retrying(lambda: FolderMirror(run).refresh())()


class FolderMirror:
    """Brings one stage's folder up to date with the shared one. Paths are relative to the top of both."""

    def __init__(self, run: StageRun) -> None:
        version = run.version
        self._run = run
        self._shared = run.dir.sources / (version.source or "")
        self._own = run.dir.own_folder(run.name, version.generation)
        self._here = shared_workdir(run.dir, version).relative_to(self._shared)
        self._frozen = {self._here / name for name in _read(self._shared / CONTENTS).get("files", ())}
        self._frozen_folders = {folder for file in self._frozen for folder in file.parents}
        self._places = {Path(os.path.normpath(self._here / place)) for place in relative_places(run.stage)}
        self._redirected, used = self._checkpoint_folders()
        # These are mirrored whatever they hold, even where they are links to the user's folders.
        self._required = {self._here, *used}
        self._required |= {
            up for path in self._required | self._places | self._redirected for up in path.parents
        }
        text = run.stage.model_dump_json(include={"command", "arguments", "env"})
        self._mentioned = set(re.findall(r"[\w.+=-]+", text)) | set(re.findall(r"[\w.+-]+", text))
        self._copies: dict[str, Record] = _read(self._own / _COPIES).get("copies", {})
        self._counts = collections.Counter[bool]()  # of the entries so far, by whether they are source

    def refresh(self) -> None:
        recorded = dict(self._copies)
        make_folder(self._own / self._here)
        queue = collections.deque([Path(ROOT)])
        while queue:
            queue.extend(self._mirror(queue.popleft()))
        for path in self._redirected:
            make_folder((self._own / path).parent)
            self._link(path, self._run.checkpoint_folder)
        self._drop_deleted_source()
        if self._copies != recorded:
            write_record(self._own / _COPIES, {"copies": self._copies})

    def _checkpoint_folders(self) -> tuple[set[Path], set[Path]]:
        """Where the script may save by a relative path: by `checkpoints.path`, and as an adapter has seen.

        The first kind leads to this stage's checkpoint folder, since the script cannot be told of another.
        """
        run, plans = self._run, self._run.state.plans
        named: set[Path] = set()
        seen: set[Path] = set()
        for version in (run.version, *filter(None, map(plans.last_version, run.version.like))):
            saves, project = run.dir.checkpoint_folder(version), Path(version.folder)
            if project in saves.parents and not saves.is_relative_to(run.dir.path):
                named.add(self._here / saves.relative_to(project))
            for entry in entries_in(saves):
                target = Path(os.readlink(entry.path)) if entry.is_symlink() else saves
                if target.is_relative_to(run.dir.sources):
                    seen.add(Path(*target.relative_to(run.dir.sources).parts[1:-1]))
        return named, seen - named

    def _mirror(self, folder: Path) -> Iterator[Path]:
        """Mirror one folder's entries, or link it whole. Yields the folders in it that are yet to do."""
        try:
            entries = [e for e in entries_in(self._shared / folder) if e.name != "__pycache__"]
        except PermissionError as error:
            log.debug("Linking %s whole: %s", folder, error)
            self._link(folder)
            return
        shown = sorted(entry.name for entry in entries if not self._is_hidden(folder / entry.name, entry))
        status = status_of(self._own / folder, follow_symlinks=False)
        if status is None or self._is_our_link(folder):
            is_large = len(shown) > min(self._room(folder), DATA_FOLDER_ENTRIES)
            if is_large and len(shown) == len(entries) and folder not in self._required:
                self._link(folder)
                return
            remove(self._own / folder)
            mode = mode_of_copy(self._shared / folder, self._own) | stat.S_IRWXU
            (self._own / folder).mkdir(stat.S_IMODE(mode))
        elif not stat.S_ISDIR(status.st_mode):  # the command has put something else there
            return
        for name in names_in(self._own / folder) - set(shown):
            if folder / name not in self._redirected and self._is_our_link(folder / name):
                remove(self._own / folder / name)
        for path in (folder / name for name in shown):
            self._counts[self._is_source(path)] += 1
            origin = status_of(self._shared / path)
            if origin is None:
                continue
            if self._is_users(path) and path not in self._required:
                self._link(path)
            elif stat.S_ISDIR(origin.st_mode):
                yield path
            elif self._is_worth_copying(path, origin):
                self._copy(path, origin)
            else:
                self._link(path)

    def _is_source(self, path: Path) -> bool:
        return path in self._frozen or path in self._frozen_folders

    def _room(self, path: Path) -> int:
        return MOST_ENTRIES - self._counts[self._is_source(path)]

    def _is_users(self, path: Path) -> bool:
        """Whether it is a link out of the frozen copies, as to data, and not to what a command left."""
        origin = self._shared / path
        if not _is_link(origin):
            return False
        target = Path(os.path.realpath(origin))
        leads_back = origin.parent.resolve().is_relative_to(target)
        return leads_back or not target.is_relative_to(self._run.dir.sources)

    def _is_hidden(self, path: Path, entry: os.DirEntry[str]) -> bool:
        if path in self._places or path in self._redirected:
            return True
        if self._is_source(path) or path in self._required:
            return False
        name = path.name
        is_save = (
            name == SET_ASIDE_FOLDER
            or _POINTER.fullmatch(name)
            or (_SAVED_FILE.fullmatch(name) and (is_weights(path) or path.suffix == ".ckpt"))
            or (_SAVED_FOLDER.fullmatch(name) and is_folder(Path(entry.path)))
        )
        return bool(is_save) and name not in self._mentioned and not self._is_users(path)

    def _is_worth_copying(self, path: Path, origin: os.stat_result) -> bool:
        if str(path) in self._copies:
            return origin.st_size <= LARGEST_FILE
        is_small = stat.S_ISREG(origin.st_mode) and origin.st_size <= LARGEST_FILE
        is_wanted = self._room(path) >= 0 or path.name in self._mentioned
        return is_small and is_wanted and os.access(self._shared / path, os.R_OK)

    def _copy(self, path: Path, origin: os.stat_result) -> None:
        """A copy follows its origin until the command writes to it. The frozen source always does."""
        target, old = self._own / path, self._copies.get(str(path))
        is_frozen = path in self._frozen
        version = [self._shared.name if is_frozen else None, origin.st_size, origin.st_mtime_ns]
        if status_of(target, follow_symlinks=False) and not self._is_our_link(path):
            is_current = old is not None and old["origin"] == version
            if self._is_untouched(path):
                if is_current:
                    return
            elif not is_frozen or (is_current and not is_code(path)) or is_folder(target):
                return
        scratch = scratch_name(target)
        try:
            copy(self._shared / path, scratch)
            rename(scratch, target)
        except FileNotFoundError as error:  # another stage's command has deleted it
            log.debug("Not mirroring %s: %s", path, error)
            return
        finally:
            discard(scratch)
        self._copies[str(path)] = {"origin": version, "copy": self._stamp(path)}

    def _stamp(self, path: Path) -> list[int] | None:
        status = status_of(self._own / path, follow_symlinks=False)
        return [status.st_size, status.st_mtime_ns] if status else None

    def _is_untouched(self, path: Path) -> bool:
        old = self._copies.get(str(path))
        return old is not None and old["copy"] == self._stamp(path)

    def _link(self, path: Path, target: Path | None = None) -> None:
        """Links within the run directory are relative, so that it can be moved."""
        link, target = self._own / path, target or self._shared / path
        is_inside = target.is_relative_to(self._run.dir.path)
        text = os.path.relpath(target, link.parent) if is_inside else str(target)
        if status := status_of(link, follow_symlinks=False):
            is_link = stat.S_ISLNK(status.st_mode)
            if is_link and os.readlink(link) == text:
                return
            if not (
                self._is_our_link(path) or self._is_untouched(path) or (is_link and path in self._redirected)
            ):
                return
            remove(link)
        self._copies.pop(str(path), None)
        link.symlink_to(text)

    def _is_our_link(self, path: Path) -> bool:
        """Whether it leads to the same path in this or an earlier frozen copy."""
        link = self._own / path
        if not _is_link(link):
            return False
        target, sources = Path(os.path.normpath(link.parent / os.readlink(link))), self._run.dir.sources
        return target.is_relative_to(sources) and target.relative_to(sources).parts[1:] == path.parts

    def _drop_deleted_source(self) -> None:
        """Copies of files that an update has taken out of the source."""
        for name, old in list(self._copies.items()):
            if old["origin"][0] not in (None, self._shared.name) and self._is_untouched(Path(name)):
                remove(self._own / name)
                del self._copies[name]


def _is_link(path: Path) -> bool:
    status = status_of(path, follow_symlinks=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def _read(file: Path) -> Record:
    try:
        return read_record(file) or {}
    except CampaignError as error:
        log.debug("Taking it for lost: %s", error)
        return {}
