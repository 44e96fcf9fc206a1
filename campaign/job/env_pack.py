"""Packs a stage's frozen code and its Python environment, so that a node reads few shared files."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from campaign import node
from campaign.base import clock
from campaign.base.disk import RECORD, Record, read_claim, scratch_name, sync, write_record
from campaign.base.storage import optional
from campaign.chain.stage_run import StageRun
from campaign.node.command import NotWarm, PythonCall
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.supervisor.attempt import AttemptSpec

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 3600  # since a half-made pack last grew

_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_BLOCK = 4096

Entry = tuple[str, os.stat_result | None]  # a relative path; without a status, it is linked and not copied


class _Interrupted(Exception):
    pass


class Packer:
    """Makes the archives that nodes unpack. Each is named by its contents, so later jobs use it again."""

    def __init__(self, interrupted: Callable[[], bool]) -> None:
        self._interrupted = interrupted
        self._made: tuple[int, Record | None] | None = None  # for which revision
        self._checked_at = 0.0

    def pack(self, run: StageRun, spec: AttemptSpec) -> Record | None:
        """What nodes need to know to unpack it. None if the stage has no pack."""
        revision, self._packs = run.version.revision, run.dir.path / "packs"
        if spec.stage.pack and (not self._made or self._made[0] != revision):
            try:
                self._made = (revision, self._pack_all(run, spec))
            except _Interrupted:
                return None
            except OSError as error:
                self._made = (revision, None)
                log.info(f"The shared disk's copy is used, because packing failed ({error}).")
        return self._made[1] if self._made and spec.stage.pack else None

    def _pack_all(self, run: StageRun, spec: AttemptSpec) -> Record:
        parts = [self._shim()]
        if run.version.source:
            frozen = SourceSnapshot.frozen(run.dir, run.version.source).hashes
            folders = {parent.as_posix() for name in frozen for parent in Path(name).parents}
            code = self._walk(spec.cwd, lambda name: name in frozen or name in folders)
            parts.append(self._part("code", spec.cwd, list(code)))
        prefix, python = self._environment(spec)
        if prefix:
            parts.append(
                self._part("environment", prefix, list(self._walk(prefix, self._outside_run(prefix))))
            )
        disk = spec.env.get("CAMPAIGN_NODE_LOCAL") or tempfile.gettempdir()
        return {"parts": parts, "python": python, "disk": os.path.abspath(disk)}

    def _shim(self) -> Record:
        """What shims and the ranks' hook import of ours, wherever and however we are installed."""
        package = Path(node.__file__).parents[1]
        needed = ("__init__.py", "__pycache__", "node")
        inside = self._walk(package.parent, lambda name: Path(name).parts[1] in needed, package.name)
        return self._part("shim", package.parent, [(package.name, package.stat()), *inside])

    def _environment(self, spec: AttemptSpec) -> tuple[Path | None, str | None]:
        """Its folder; and, if the command is one plain call of Python, that Python's place in it."""
        env, plain = {**os.environ, **spec.env}, True
        try:
            python: str | None = PythonCall.of(spec.argv, env, str(spec.cwd)).executable(str(spec.cwd))
        except NotWarm:
            found = (shutil.which(name, path=env.get("PATH")) for name in ("python", "python3"))
            python, plain = next(filter(None, found), None), False
        said = ""
        if python:
            question = [python, "-I", "-c", "import sys; print(sys.prefix, sys.executable, sep='\\n')"]
            try:
                said = os.fsdecode(subprocess.run(question, env=env, capture_output=True, timeout=600).stdout)
            except (OSError, subprocess.SubprocessError) as error:
                log.debug("Cannot ask %s for its environment: %s", python, error)
        prefix, executable = ["", "", *said.splitlines()][-2:]
        if not prefix or prefix in _SYSTEM_PREFIXES or not Path(executable).is_relative_to(prefix):
            why = f"{python} has no environment of its own" if python else "the command finds no Python"
            log.info(f"No Python environment is packed, because {why}.")
            return None, None
        return Path(prefix), os.path.relpath(executable, prefix) if plain else None

    def _outside_run(self, root: Path) -> Callable[[str], bool]:
        """Conda's base holds other environments and a cache, and a run directory may lie anywhere."""
        skipped = {os.path.relpath(self._packs.parent, root.resolve())}
        skipped |= {"envs", "pkgs"} if (root / "conda-meta").is_dir() else set()
        return lambda name: name not in skipped

    def _walk(self, root: Path, copied: Callable[[str], bool], above: str = "") -> Iterator[Entry]:
        self._check_interrupted()
        for entry in sorted(os.scandir(root / above), key=lambda entry: entry.name):
            name = os.path.join(above, entry.name)
            with contextlib.suppress(FileNotFoundError):
                if not copied(name):
                    if entry.name != "__pycache__":
                        yield name, None
                elif entry.is_dir(follow_symlinks=False):
                    yield name, entry.stat()
                    yield from self._walk(root, copied, name)
                elif entry.is_symlink() or entry.is_file():
                    yield name, entry.stat(follow_symlinks=False)

    def _check_interrupted(self) -> None:
        if clock.monotonic() - self._checked_at > 0.5:
            self._checked_at = clock.monotonic()
            if self._interrupted():
                raise _Interrupted

    def _part(self, kind: str, root: Path, entries: list[Entry]) -> Record:
        listing = [
            (name, status and not stat.S_ISDIR(status.st_mode) and (status.st_size, status.st_mtime_ns))
            for name, status in entries
            if "__pycache__" not in name
        ]
        identity = json.dumps([os.getuid(), str(root), listing])  # a pack is closed to other users
        folder = self._packs / f"{kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        record, archive = read_claim(folder), folder / "pack.tar"
        if not record or not (archive.is_file() and _sum(archive) == record["sha256"]):
            shutil.rmtree(folder, ignore_errors=True)
            record = None
        if record is None:
            log.info(f"Packing {root}: {len(entries):,} files.")
            self._clear_older(str(root))
            record = self._write(folder, root, entries)
        return {**record, "kind": kind, "name": folder.name, "archive": str(archive)}

    def _write(self, folder: Path, root: Path, entries: list[Entry]) -> Record:
        """Of jobs that pack the same thing at once, the first to finish wins, and the others use its pack."""
        scratch = scratch_name(folder)
        scratch.mkdir(0o700, parents=True)  # an archive keeps none of its files' permissions
        try:
            with tarfile.open(scratch / "pack.tar", "w", format=tarfile.GNU_FORMAT) as archive:
                for name, status in entries:
                    self._check_interrupted()
                    _add(archive, root, name, status)
            sync(scratch / "pack.tar")
            size = sum(_BLOCK + (status.st_size if status else 0) for _, status in entries)
            record = {"origin": str(root), "bytes": size, "sha256": _sum(scratch / "pack.tar")}
            write_record(scratch / RECORD, record)
            try:
                os.rename(scratch, folder)
            except OSError:
                if not (winner := read_claim(folder)):
                    raise
                return winner
            return record
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _clear_older(self, origin: str) -> None:
        """A node that is unpacking one of them has it open."""
        for folder in self._packs.glob("*-*"):
            with optional(f"delete the old pack {folder.name}"):
                if folder.name.startswith("."):
                    outdated = clock.now() - (folder / "pack.tar").stat().st_mtime > ABANDONED_SECONDS
                else:
                    outdated = (read_claim(folder) or {}).get("origin") == origin
                if outdated:
                    shutil.rmtree(folder)


def _sum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _add(archive: tarfile.TarFile, root: Path, name: str, status: os.stat_result | None) -> None:
    member, path = tarfile.TarInfo(name), root / name
    if status is None or stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, _link_target(root, name, status is not None)
        archive.addfile(member)
    elif stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
    else:
        with open(path, "rb") as file:
            now = os.fstat(file.fileno())
            member.size, member.mode, member.mtime = now.st_size, stat.S_IMODE(now.st_mode), int(now.st_mtime)
            archive.addfile(member, file)


def _link_target(root: Path, name: str, is_link: bool) -> str:
    """A link within the pack stays within it. Any other leads to where it does now."""
    if not is_link:
        return str(root / name)
    here = (root / name).parent
    target = Path(os.path.normpath(here / os.readlink(root / name)))
    return os.path.relpath(target, here) if target.is_relative_to(root) else str(target)
