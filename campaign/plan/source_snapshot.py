"""The frozen copy in which commands run: the source is copied, and everything beside it is linked."""

import json
import logging
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from campaign.artifacts.checksums import sum_files
from campaign.base.disk import copy as copy_file
from campaign.base.disk import read_record, scratch_name, write_record
from campaign.base.permissions import is_forbidden, mode_of_copy
from campaign.base.storage import may_pass
from campaign.journal.layout import RunDir
from campaign.plan.source_files import LARGEST_FILE, git, is_code, source_files
from campaign.spec.places import LEVELS_ABOVE

CONTENTS = "source.json"
ROOT = "root"  # in a copy, the highest of the folders that it mirrors
_WORD = re.compile(rb"[\w.+-]+")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceSnapshot:
    """The files of a folder that are its source, at one moment."""

    folder: Path
    hashes: dict[str, str]  # by path in the folder

    @classmethod
    def read(cls, folder: Path, listed: Collection[str] | None, data: Collection[Path]) -> "SourceSnapshot":
        names = [file.relative_to(folder).as_posix() for file in source_files(folder, listed, data)]
        return cls(folder, hash_files(folder, names))

    @classmethod
    def frozen(cls, run: RunDir, name: str) -> "SourceSnapshot":
        record = read_record(run.sources / name / CONTENTS) or {"folder": "", "files": {}}
        return cls(Path(record["folder"]), record["files"])

    def changes_since(self, old: "SourceSnapshot", ignore: Collection[str] = ()) -> list[str]:
        """A new file is a change only if it is code. Anything else new is linked, as data is.

        Another user's private file cannot be compared, and counts as unchanged.
        """
        changes = []
        for name in sorted((self.hashes.keys() | old.hashes.keys()) - set(ignore)):
            if name not in old.hashes:
                if is_code(Path(name)):
                    changes.append(f"{name} is new")
            elif self.hashes.get(name) != old.hashes[name] and not is_forbidden(self.folder / name):
                changes.append(f"{name} {'has changed' if name in self.hashes else 'is gone'}")
        return changes

    @property
    def commit(self) -> str | None:
        return (
            git(self.folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*") or ""
        ).strip() or None

    @property
    def digest(self) -> str:
        """With which the name of its frozen copy begins."""
        contents = {"folder": str(self.folder), "files": self.hashes}
        return xxhash.xxh3_64_hexdigest(json.dumps(contents).encode())[:10]

    @property
    def place(self) -> Path:
        """Of the folder inside its copy, which mirrors the levels above it."""
        return Path(ROOT, *self.folder.parts[1:][-LEVELS_ABOVE:])

    def freeze(self, run: RunDir, stages_text: str, earlier: Iterable[Path] = ()) -> str:
        """Make the copy and return its name.

        Of the folders above, only entries that the source or `stages_text` mentions are linked. Files
        that commands left in `earlier` copies are linked too, so that an update hides none of them.
        """
        words = set(_WORD.findall(stages_text.encode(errors="replace")))
        scratch = scratch_name(run.sources / "copy")
        copy = scratch / self.place
        copy.mkdir(parents=True)
        try:
            # Oldest first, so that `make` finds the copies in the order of the originals.
            for name in sorted(self.hashes, key=lambda name: (self.folder / name).stat().st_mtime_ns):
                copy_source_file(self.folder, copy, name, Path(name))
                if (copy / name).stat().st_size <= LARGEST_FILE:
                    words.update(_WORD.findall((copy / name).read_bytes()))
            hashes = hash_files(copy, self.hashes)
            link_rest(self.folder, copy, run.path, code_too=True)
            for original, mirror in list(zip(self.folder.parents, copy.parents, strict=False))[:LEVELS_ABOVE]:
                _link_mentioned(original, mirror, words)
            for old in earlier:
                _link_leftovers(run, old, copy, self.hashes)
            record = {"folder": str(self.folder), "files": hashes, "links": _links_in(scratch)}
            write_record(scratch / CONTENTS, record)
            name = f"{SourceSnapshot(self.folder, hashes).digest}-{scratch.name[-4:]}"
            os.rename(scratch, run.sources / name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return name


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: entry["xxh3_128"] for name, entry in sum_files(folder, names).items()}


def copy_source_file(original: Path, copy: Path, name: str, target: Path) -> None:
    """Copy `original / name` to `copy / target`. No folder on the way is more open than its original."""
    for folder in reversed(Path(name).parents[:-1]):
        if not (copy / folder).is_dir():
            mode = mode_of_copy(original / folder, copy) | stat.S_IRWXU
            (copy / folder).mkdir(mode, exist_ok=True)
    copy_file(original / name, copy / target)


def _links_in(top: Path) -> dict[str, str]:
    """Each link's target by its path, so that it can be made again after a purge."""
    links = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink():
                links[path.relative_to(top).as_posix()] = os.readlink(path)
    return links


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        if may_pass(error):
            raise
        log.debug("Nothing in %s is linked: %s", folder, error)
        return []


def link_rest(original: Path, copy: Path, run: Path, code_too: bool, never: Collection[Path] = ()) -> None:
    """Link whatever the copy lacks. `never` are frozen files, for which no changed original may stand in."""
    for entry in _entries(original):
        twin = copy / entry.name
        if twin.is_dir() and not twin.is_symlink():
            link_rest(entry, twin, run, code_too, never)
        elif entry.name in ("__pycache__", ".git") or entry == run or twin in never or os.path.lexists(twin):
            continue
        elif run.is_relative_to(entry):  # a link to it would lead back into this copy
            twin.mkdir(exist_ok=True)
            link_rest(entry, twin, run, code_too, never)
        elif code_too or not is_code(entry):
            make_link(twin, entry)


def make_link(place: Path, target: Path) -> None:
    try:
        place.symlink_to(target)
    except FileExistsError:
        log.debug("Another process has linked %s.", place)
    except PermissionError as error:  # in a folder that only a teammate may change
        log.warning("Cannot link %s into the frozen source: %s", target, error)


def _link_mentioned(original: Path, mirror: Path, words: set[bytes]) -> None:
    for entry in _entries(original):
        if words.issuperset(_WORD.findall(os.fsencode(entry.name))) and not (mirror / entry.name).exists():
            (mirror / entry.name).symlink_to(entry)


def _link_leftovers(run: RunDir, old: Path, copy: Path, present: dict[str, str]) -> None:
    """Link what commands have written in an earlier copy. If its list is lost, no code is linked."""
    listed = SourceSnapshot.frozen(run, old.relative_to(run.sources).parts[0]).hashes
    frozen = listed or present
    folders = {parent.as_posix() for name in frozen for parent in Path(name).parents} | {"."}
    for folder in folders:
        for entry in _entries(old / folder):
            name = entry.relative_to(old).as_posix()
            made_here = entry.resolve().is_relative_to(run.sources) and entry.name != "__pycache__"
            if not listed and is_code(entry):
                continue
            if made_here and name not in frozen and name not in folders and not os.path.lexists(copy / name):
                (copy / folder).mkdir(parents=True, exist_ok=True)
                (copy / name).symlink_to(entry.resolve())
