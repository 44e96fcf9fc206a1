"""Which files of a campaign's folder are its source."""

import logging
import os
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.base.permissions import is_forbidden
from campaign.journal.layout import is_run_directory

LARGEST_FILE = 1 << 20
MOST_FILES = 20_000
MOST_BYTES = 500 << 20
DATA_FOLDER_ENTRIES = 200  # a folder of more entries than this, and no code, holds data

_CODE = {".py", ".pyi", ".pyx", ".sh", ".bash", ".zsh", ".c", ".cc", ".cpp", ".cu", ".h", ".jl", ".r", ".pl"}
# Output and bulk data: these change or grow without the program changing.
_NEVER_SOURCE = {
    ".log",
    ".out",
    ".err",
    ".pid",
    ".pyc",
    ".swp",
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".distcp",
}
_TOOL_FOLDERS = {".git", ".hg", "__pycache__", "node_modules", "runinfo", "wandb", ".ipynb_checkpoints"}

log = logging.getLogger(__name__)


def is_code(path: Path) -> bool:
    return path.suffix.lower() in _CODE


def git(folder: Path, *arguments: str) -> str | None:
    """Its output; None if it fails, as outside a checkout."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        log.debug("Cannot ask git about %s: %s", folder, error)
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def _ignored(folder: Path) -> set[Path]:
    """A folder that is ignored as a whole, or lies in no checkout, has nothing ignored inside it."""
    if git(folder, "check-ignore", "--quiet", ".") is not None:
        return set()
    listing = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {folder / name for name in (listing or "").split("\0") if name}


def is_never_copied(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()
    is_cache = folder.name.startswith(".") and folder.name.endswith(("_cache", "hypothesis"))
    return folder.name in _TOOL_FOLDERS or is_cache or is_environment or is_run_directory(folder)


def _walk(folder: Path, skipped: Collection[Path], everything: bool) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except PermissionError as error:
        log.debug("Nothing in %s is frozen: %s", folder, error)
        return
    if not everything and len(entries) > DATA_FOLDER_ENTRIES and not any(map(is_code, entries)):
        return
    for path in entries:
        if path in skipped or is_forbidden(path):
            continue
        if path.is_dir():
            if not path.is_symlink() and not is_never_copied(path):
                yield from _walk(path, skipped, everything)
        elif path.is_file() and (everything or _is_small_source(path)):
            yield path


def _is_small_source(file: Path) -> bool:
    return file.stat().st_size <= LARGEST_FILE and file.suffix not in _NEVER_SOURCE


def source_files(folder: Path, listed: Collection[str] | None, data: Collection[Path]) -> list[Path]:
    """`listed` is the campaign's `source` key. `data` are paths that are linked even if they are small."""
    if listed is None:
        found: Iterator[Path] = _walk(folder, {*data, *_ignored(folder)}, everything=False)
    else:
        roots = [Path(os.path.normpath(folder / name)) for name in listed]
        found = (file for root in roots for file in (_walk(root, data, True) if root.is_dir() else [root]))
    files: dict[Path, int] = {}
    size = 0
    for file in found:
        size += files.setdefault(file, file.stat().st_size)
        if len(files) > MOST_FILES or size > MOST_BYTES:
            raise BadInput(
                f"{folder} holds more than {MOST_FILES} files or {MOST_BYTES >> 20} MB of source, "
                "which is too much to freeze: list the code under `source:`"
            )
    return list(files)
