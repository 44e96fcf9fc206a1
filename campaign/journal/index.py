"""The list of a user's campaigns, under their XDG state folder.

Each campaign has a small file of its own, named after its run directory and replaced by one rename. So any
number of processes may add to the list at once. Nothing but `campaign list` depends on it.
"""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from campaign.base.disk import read_record, remove, write_record
from campaign.base.errors import CampaignError
from campaign.base.files import names_in
from campaign.journal.layout import RunDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexEntry:
    """A campaign, as it was when it was added."""

    directory: Path
    name: str
    id: str


def index_folder() -> Path:
    """The XDG rules pass over a relative path."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "campaign", "index")


def _file_of(directory: Path) -> Path:
    return index_folder() / f"{hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]}.json"


def _read_entry(file: Path) -> IndexEntry | None:
    record = read_record(file)
    if record is None:
        return None
    directory, name, id = (record.get(key) for key in ("dir", "name", "id"))
    if not (isinstance(name, str) and isinstance(id, str) and isinstance(directory, str)):
        raise CampaignError(f"{file} is damaged: it needs `dir`, `name` and `id` as text")
    if not os.path.isabs(directory) or "\0" in directory:
        raise CampaignError(f"{file} is damaged: its `dir` is no absolute path")
    return IndexEntry(Path(directory), name, id)


def add_to_index(run: RunDir) -> None:
    """A home that cannot be written costs the campaign its place in the list, and no more."""
    file, entry = _file_of(run.path), IndexEntry(run.path, run.name, run.id)
    try:
        if _read_entry(file) == entry:
            return
    except (OSError, CampaignError) as error:
        log.debug("Writing the campaign's entry in the list again: %s", error)
    try:
        if not file.is_absolute():
            raise FileNotFoundError("this user has no home folder")
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(file, {"dir": str(run.path), "name": run.name, "id": run.id}, mode=0o600)
    except OSError as error:
        log.debug("Cannot add %s to the list of campaigns: %s", run.path, error)


def remove_from_index(entry: IndexEntry) -> None:
    remove(_file_of(entry.directory))


def read_index() -> tuple[list[IndexEntry], list[str]]:
    """The entries, and what is wrong with each file that cannot be read."""
    folder, entries, problems = index_folder(), {}, []
    for name in sorted(names_in(folder)):
        if name.endswith(".json") and not name.startswith("."):
            try:
                if entry := _read_entry(folder / name):
                    entries[entry.directory] = entry
            except (OSError, CampaignError) as error:
                problems.append(str(error))
    return list(entries.values()), problems
