"""A campaign's file and small source, packed into a request and unpacked in the site's work directory."""

import base64
import os
import secrets
import stat
import zlib
from pathlib import Path, PurePosixPath

from campaign.base.disk import Record, read_record, sync, write_record
from campaign.base.errors import BadInput
from campaign.journal.layout import is_run_directory
from campaign.node.diagnostics import ignoring
from campaign.plan.source_files import LARGEST_FILE, MOST_FILES, source_files
from campaign.remote.protocol import LARGEST_REQUEST, SentFile
from campaign.spec.stage import Plan

LARGEST_PACKED = LARGEST_REQUEST - 500_000  # the rest is for the request's other keys and the SDK's wrapping
LARGEST_UNPACKED = 200 << 20

_PRIVATE = {".git", ".globus", ".globus_compute", ".ssh", ".aws", ".netrc", ".env"}


def pack(plan: Plan, file: Path) -> tuple[Record, list[str]]:
    """The files by name, and a warning for what stays behind."""
    folder = plan.folder
    sources = (source for stage in plan.stages.values() for source in stage.inputs.values())
    inputs = {Path(source.location or "") for source in sources if source.kind == "path"}
    beside = sorted(path for path in inputs if path.is_relative_to(folder) and path.exists())
    small = {path: found for path in beside if (found := _if_small(path))}
    written = {Path(stage.checkpoints.path) for stage in plan.stages.values() if stage.checkpoints.path}
    paths = [folder / file.name, *source_files(folder, plan.source, {*inputs, *written})]
    paths += [path for contents in small.values() for path in contents]
    names = sorted({path.relative_to(folder).as_posix() for path in paths})
    private = sorted({part for name in names for part in name.split("/")} & _PRIVATE)
    names = [name for name in names if _PRIVATE.isdisjoint(name.split("/"))]
    _require_room({name: (folder / name).stat().st_size for name in names}, LARGEST_UNPACKED)
    files = {name: _packed(folder / name) for name in names}
    _require_room(
        {name: len(entry["data"]) + 6 * len(name) + 50 for name, entry in files.items()}, LARGEST_PACKED
    )
    warnings = [f"warning: {name} may hold credentials, and is never sent" for name in private]
    return files, warnings + [
        f"warning: the input {path.relative_to(folder)} is too large to travel, so it has to be on the site"
        for path in beside
        if path not in small
    ]


def _if_small(root: Path) -> list[Path]:
    """An input's files, or none if it is too large: it is sent whole or not at all."""
    files, size = [], 0
    for path in root.rglob("*") if root.is_dir() else [root]:
        size += path.stat().st_size
        if size > LARGEST_FILE or (path.is_symlink() and path.is_dir()):
            return []
        if path.is_file():
            files.append(path)
    return files


def _packed(path: Path) -> Record:
    data = base64.b64encode(zlib.compress(path.read_bytes())).decode()
    return {"data": data, "executable": bool(path.stat().st_mode & stat.S_IXUSR)}


def _require_room(sizes: dict[str, int], limit: int) -> None:
    """Refuse files that together exceed the limit."""
    if (total := sum(sizes.values())) > limit:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        raise BadInput(
            f"the source takes {total / 1e6:.1f} MB, and a Globus Compute request holds "
            f"{LARGEST_REQUEST // 1_000_000} MB (the largest files are {', '.join(largest)}): list only the "
            "code under `source:`, or put the campaign on the site and pass --on-site"
        )


def unpack(files: dict[str, SentFile], workdir: Path, name: str, run_dir: Path) -> None:
    """Make `workdir/name` hold the files, and drop those that an earlier request had sent and this has not.

    The folder is the same each time, since stages know their inputs and checkpoints by absolute path.
    Nothing is written until every name and every file's data have been checked.
    """
    workdir = workdir.resolve()
    folder, listings = workdir / name, workdir / ".sent"
    contents = _contents(files)
    for relative in contents:
        if fault := _name_problem(relative, contents) or _path_problem(folder / relative, folder, run_dir):
            raise BadInput(f"cannot unpack {relative!r}: {fault}")
    listings.mkdir(parents=True, exist_ok=True)
    listing = listings / f"{name}.json"
    earlier = (read_record(listing) or {"files": []})["files"]
    write_record(listing, {"files": sorted({*earlier, *contents})})
    for relative in set(earlier) - contents.keys():
        if not _path_problem(folder / relative, folder, run_dir):
            with ignoring(f"delete {relative}", FileNotFoundError, NotADirectoryError):
                (folder / relative).unlink()
    for relative, content in contents.items():
        _put(folder / relative, content, files[relative].executable, listings)
    write_record(listing, {"files": sorted(contents)})


def holds(folder: Path, files: dict[str, SentFile]) -> bool:
    """Whether the folder already has these files, with this content."""
    contents = _contents(files)
    return all(
        not _name_problem(name, contents) and _has(folder / name, content)
        for name, content in contents.items()
    )


def _has(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _contents(files: dict[str, SentFile]) -> dict[str, bytes]:
    if len(files) > MOST_FILES:
        raise BadInput(f"the request holds more than {MOST_FILES} files")
    contents, room = {}, LARGEST_UNPACKED
    for name, file in files.items():
        inflater = zlib.decompressobj()
        try:
            contents[name] = inflater.decompress(base64.b64decode(file.data, validate=True), room + 1)
        except (ValueError, zlib.error):
            raise BadInput(f"cannot unpack {name!r}: its data is not zlib in base64") from None
        room -= len(contents[name])
        if room < 0:
            raise BadInput(f"the files unpack to more than {LARGEST_UNPACKED >> 20} MB")
        if not inflater.eof:
            raise BadInput(f"cannot unpack {name!r}: its data is cut short")
    return contents


def _name_problem(name: str, others: dict[str, bytes]) -> str | None:
    parts = name.split("/")
    if not name.isprintable() or any(part in ("", ".", "..") or len(part.encode()) > 255 for part in parts):
        return "a name has to be a plain relative path"
    if ".git" in parts:
        return "git's own files are not source"
    if any(str(parent) in others for parent in PurePosixPath(name).parents):
        return "its folder is sent as a file too"
    return None


def _path_problem(path: Path, folder: Path, run_dir: Path) -> str | None:
    place = path.parent.resolve() / path.name
    if not place.is_relative_to(folder):
        return f"a link leads out of {folder}"
    inside = [parent for parent in place.parents if parent.is_relative_to(folder)]
    if place.is_relative_to(run_dir.resolve()) or any(map(is_run_directory, inside)):
        return "it would land in a run directory"
    return "a folder of that name is there" if place.is_dir() and not place.is_symlink() else None


def _put(path: Path, content: bytes, executable: bool, scratch_folder: Path) -> None:
    """The scratch file lies outside the source, which another delivery of this request may be freezing."""
    if _has(path, content) and os.access(path, os.X_OK) == executable:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_folder / secrets.token_hex(8)
    try:
        scratch.touch(0o777 if executable else 0o666, exist_ok=False)
        scratch.write_bytes(content)
        sync(scratch)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
