"""Where things lie in a run directory."""

import contextlib
import hashlib
import os
import secrets
import stat
import time
from functools import cached_property
from pathlib import Path

from campaign.artifacts.manifest import SUFFIX
from campaign.base.disk import Numbered, claim, read_claim
from campaign.base.errors import BadInput

IDENTITY = "campaign"


def is_run_directory(path: Path) -> bool:
    return (path / IDENTITY / "record.json").is_file()


def generation_name(name: str, generation: int) -> str:
    """A stage that reruns gets new folders, so that nothing finished is overwritten."""
    return name if generation == 1 else f"{name}.{generation}"


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.plans = Numbered(self.path / "plans")
        self.orders = Numbered(self.path / "orders")
        self.journal = self.path / "journal"
        self.sources = self.path / "source"
        self.artifacts = self.path / "artifacts"
        self.held = self.path / "held"
        self.local_jobs = self.path / "local"

    @classmethod
    def create(cls, path: Path, name: str) -> "RunDir":
        """Make the directory, or open the one that this campaign already has."""
        run = cls(path)
        try:
            above = next(folder for folder in run.path.parents if folder.exists()).stat().st_mode
            is_new = not is_run_directory(run.path)
            claim(run.path / IDENTITY, {"name": name, "id": secrets.token_hex(4), "created": time.time()})
            for folder in (run.plans.folder, run.orders.folder, run.journal):
                folder.mkdir(exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot use {path} as the run directory: {error.strerror}") from None
        if is_new and above & stat.S_IWGRP and not above & stat.S_ISVTX:  # a team's folder: all may stop it
            with contextlib.suppress(OSError):
                run.orders.folder.chmod(run.orders.folder.stat().st_mode | stat.S_IRWXG)
        run.expect(name)
        return run

    def expect(self, name: str) -> None:
        if self.name != name:
            raise BadInput(f"{self.path} holds the campaign {self.name}, not {name}: choose another --dir")

    @cached_property
    def _identity(self) -> dict[str, str]:
        identity = read_claim(self.path / IDENTITY)
        if identity is None:
            raise BadInput(f"{self.path} holds no campaign: start one with `campaign run FILE`")
        return identity

    @property
    def name(self) -> str:
        return self._identity["name"]

    @property
    def id(self) -> str:
        return self._identity["id"]

    @property
    def tag(self) -> str:
        """Part of every job's name, so that no job of a stranger, or of a copy, can pass for ours."""
        return hashlib.sha256(self.id.encode() + os.fsencode(self.path)).hexdigest()[:8]

    def is_copy_of(self, path: Path) -> bool:
        """As against the same directory, moved or under another name."""
        try:
            return path != self.path and RunDir(path).id == self.id and not path.samefile(self.path)
        except PermissionError:
            return True
        except (OSError, BadInput):
            return False

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def links(self, stage: str) -> Numbered:
        return Numbered(self.stage(stage) / "links")

    def leases(self, stage: str) -> Numbered:
        return Numbered(self.stage(stage) / "leases")

    def log(self, stage: str, link: int) -> Path:
        """The command's output and the supervisor's notes."""
        return self.stage(stage) / "logs" / f"job-{link:06d}.log"

    def scheduler_log(self, stage: str, link: int) -> Path:
        """What the job script and the scheduler print."""
        return self.log(stage, link).with_suffix(".out")

    def curve(self, stage: str, attempt: int) -> Path:
        return self.stage(stage) / "curves" / f"attempt-{attempt:06d}.csv"

    def guard_memory(self, stage: str, generation: int) -> Path:
        return self.stage(stage) / f"{generation_name('guard', generation)}.json"

    def arrival(self, location: str) -> Path:
        """Where an input from a Globus collection lies. Its folder appears, whole, by one rename."""
        folder = self.path / "arrivals" / hashlib.sha256(location.encode()).hexdigest()[:16]
        return folder / (location.rstrip("/").rpartition("/")[2].lstrip(".") or "input")

    def pulse(self, stage: str) -> Path:
        return self.stage(stage) / "pulse.json"

    def outputs(self, stage: str, generation: int) -> Path:
        """Appears by one rename, when the stage is done."""
        return self.artifacts / generation_name(stage, generation)

    def held_checkpoint(self, stage: str, generation: int, step: int) -> Path:
        """The folder with our copy of a checkpoint that another stage reads."""
        return self.held / f"{generation_name(stage, generation)}@{step}"

    def held_copy(self, stage: str, generation: int, step: int) -> Path | None:
        manifests = self.held_checkpoint(stage, generation, step).glob(f"*{SUFFIX}")
        return next((path.with_name(path.name.removesuffix(SUFFIX)) for path in manifests), None)

    def shorten(self, path: Path) -> str:
        """Relative to the run directory where it lies inside, so that the directory can be moved."""
        return str(path.relative_to(self.path) if path.is_relative_to(self.path) else path)

    def checkpoint_manifest(self, stage: str, generation: int, step: int) -> Path:
        return self.stage(stage) / generation_name("manifests", generation) / f"step-{step}.json"
