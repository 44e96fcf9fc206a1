"""Where things lie in a run directory."""

import hashlib
import logging
import os
import secrets
import stat
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from campaign.artifacts.manifest import SUFFIX, read_manifest, read_outputs
from campaign.artifacts.types import TYPES, Artifact
from campaign.base.disk import RECORD, Numbered, Record, claim, make_folder, read_claim
from campaign.base.errors import BadInput
from campaign.base.files import exists, is_file, names_in, status_of
from campaign.base.storage import may_pass, optional
from campaign.journal.stage_version import StageVersion
from campaign_providers.umask import own_umask

IDENTITY = "campaign"

_LONGEST_LABEL = 100

log = logging.getLogger(__name__)


def is_run_directory(path: Path) -> bool:
    """Also one that has lost its identity record, and is known by its numbered plans."""
    if is_file(path / IDENTITY / RECORD):
        return True
    try:
        return any(len(name) == 6 and name.startswith("00") for name in names_in(path / "plans"))
    except PermissionError as error:
        log.debug("Taking %s for no run directory: %s", path, error)
        return False


def generation_name(name: str, generation: int) -> str:
    """A stage that reruns gets new folders, so that nothing finished is overwritten."""
    return name if generation == 1 else f"{name}.{generation}"


def job_name(campaign: str, tag: str, stage: str, number: int) -> str:
    label = f"{campaign}.{stage}".replace("@", ".")
    if "@" in stage and len(label) > _LONGEST_LABEL:  # variants differ only at the end
        label = f"{label[: _LONGEST_LABEL - 9]}.{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return f"{label[:_LONGEST_LABEL]}.{number}.{tag}"


def _pass_on_group(folder: Path) -> None:
    """Where a group may write, what each member makes has to belong to that group, and not to their own."""
    with optional(f"set the setgid bit of {folder}"):
        mode = folder.stat().st_mode
        if mode & stat.S_IWGRP and not mode & (stat.S_ISGID | stat.S_ISVTX):
            folder.chmod(mode | stat.S_ISGID)


class RunDir:
    """The paths of one campaign. `docs/formats.md` says what each holds."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.plans = Numbered(self.path / "plans")
        self.commands = Numbered(self.path / "orders")
        self.journal = self.path / "journal"
        self.sources = self.path / "source"
        self.artifacts = self.path / "artifacts"
        self.held = self.path / "held"
        self.stalls = self.path / "stalls"
        self.local_jobs = self.path / "local"

    @classmethod
    def create(cls, path: Path, name: str) -> "RunDir":
        """Make the directory, or open the one that this campaign already has."""
        run = cls(path)
        try:
            above = next(folder for folder in run.path.parents if folder.exists()).stat().st_mode
            is_new = not is_run_directory(run.path)
            fresh = {"name": name, "id": secrets.token_hex(4), "created": time.time()}
            if is_new:
                make_folder(run.path)
                _pass_on_group(run.path)
            if read_claim(run.path / IDENTITY) is None:  # a teammate may open it without the right to write
                claim(run.path / IDENTITY, run.find_identity() or fresh)
            for folder in (run.plans.folder, run.commands.folder, run.journal):
                folder.mkdir(exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot use {path} as the run directory: {error.strerror}") from None
        if is_new and above & stat.S_IWGRP and not above & stat.S_ISVTX:  # a team's folder: all may stop it
            with optional("let the team stop the campaign"):
                run.commands.folder.chmod(run.commands.folder.stat().st_mode | stat.S_IRWXG)
        run.expect(name)
        return run

    def expect(self, name: str) -> None:
        if self.name != name:
            raise BadInput(f"{self.path} holds the campaign {self.name}, not {name}: choose another --dir")

    @cached_property
    def identity(self) -> Record:
        if identity := self.find_identity():
            return identity
        if is_run_directory(self.path):
            raise BadInput(
                f"{self.path / IDENTITY / RECORD} is lost: `campaign run FILE --update` writes it again, "
                "and keeps the checkpoints"
            )
        raise BadInput(f"{self.path} holds no campaign: start one with `campaign run FILE`")

    def find_identity(self) -> Record | None:
        return read_claim(self.path / IDENTITY) or next(self._copies_of_identity(), None)

    def _copies_of_identity(self) -> Iterator[Record]:
        """Plans and manifests repeat the name and the id."""
        for number in reversed(self.plans.numbers()):
            if identity := (self.plans.read_if_there(number) or {}).get("campaign"):
                yield identity
        for stage in self.stage_names():
            for generation in self.generations_with_folders(stage):
                for step in self.steps_with_manifests(stage, generation)[-1:]:
                    if manifest := read_manifest(self.checkpoint_manifest(stage, generation, step)):
                        made_by = manifest["provenance"]
                        yield {"name": made_by["campaign"], "id": made_by["campaign_id"]}

    @property
    def name(self) -> str:
        return str(self.identity["name"])

    @property
    def id(self) -> str:
        return str(self.identity["id"])

    @property
    def tag(self) -> str:
        """Part of every job's name, so that no job of a stranger, or of a copy, can pass for ours."""
        return hashlib.sha256(self.id.encode() + os.fsencode(self.path)).hexdigest()[:8]

    @property
    def umask(self) -> int:
        """Of whoever started the campaign, as the mode of `plans` shows it. So `chmod -R` changes it.

        Everything is written under it, also from cron. A mode alone lets no stranger write, though, since
        some file systems give that right to all.
        """
        status, own = status_of(self.plans.folder), own_umask()
        return (~status.st_mode & 0o077) | (own & stat.S_IWOTH) if status else own

    def is_copy_of(self, path: Path) -> bool:
        """As against the same directory, moved or under another name."""
        try:
            return path != self.path and RunDir(path).id == self.id and not path.samefile(self.path)
        except PermissionError:
            return True
        except (OSError, BadInput) as error:
            if may_pass(error):
                raise
            log.debug("%s is no campaign any more: %s", path, error)
            return False

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def stage_names(self) -> list[str]:
        """Of the stages that have a folder, whether or not a plan names them."""
        return sorted(name for name in names_in(self.path / "stages") if not name.startswith("."))

    def generations_with_folders(self, stage: str) -> set[int]:
        """Those that have left outputs, checkpoints or manifests, or the empty folder of any."""
        stems = ((self.artifacts, (stage,)), (self.stage(stage), ("checkpoints", "manifests")))
        found = set()
        for folder, wanted in stems:
            for name in names_in(folder):
                stem, _, number = name.rpartition(".")
                if name in wanted:
                    found.add(1)
                elif stem in wanted and number.isdecimal():
                    found.add(int(number))
        return found

    def slots(self, stage: str) -> Numbered:
        return Numbered(self.stage(stage) / "links")

    def leases(self, stage: str) -> Numbered:
        return Numbered(self.stage(stage) / "leases")

    def log(self, stage: str, slot: int) -> Path:
        """The command's output and the supervisor's notes."""
        return self.stage(stage) / "logs" / f"job-{slot:06d}.log"

    def scheduler_log(self, stage: str, slot: int) -> Path:
        """What the job script and the scheduler print."""
        return self.log(stage, slot).with_suffix(".out")

    def set_aside(self, stage: str) -> Path:
        return self.stage(stage) / "set-aside"

    def curve(self, stage: str, attempt: int) -> Path:
        return self.stage(stage) / "curves" / f"attempt-{attempt:06d}.csv"

    def metrics(self, stage: str, attempt: int) -> Path:
        return self.stage(stage) / "metrics" / f"attempt-{attempt:06d}.csv"

    def tracker_folder(self, tracker: str, stage: str, generation: int) -> Path:
        """A stage's run in `tensorboard` or `wandb`."""
        return self.path / tracker / generation_name(stage, generation)

    def guard_memory(self, stage: str, generation: int) -> Path:
        return self.stage(stage) / f"{generation_name('guard', generation)}.json"

    def own_folder(self, stage: str, generation: int) -> Path:
        """For a stage with a working folder of its own. It is laid out like a frozen copy."""
        return self.stage(stage) / generation_name("work", generation)

    def module_pins(self, stage: str, generation: int) -> Path:
        """Lines of a module's name and the version that it first loaded. Variants and runs share one."""
        return self.path / "modules" / generation_name(stage.partition("@")[0], generation)

    def output_listings(self, stage: str, generation: int) -> Path:
        """What lay at the places of its outputs when its last attempt began."""
        return self.stage(stage) / f"{generation_name('places', generation)}.json"

    @property
    def save_folder_claims(self) -> Path:
        """Adapters note here which stage saves into each folder that a script has named."""
        return self.path / "save-folders"

    def arrival(self, location: str) -> Path:
        """Where an input from a Globus collection lies. Its folder appears, whole, by one rename."""
        folder = self.path / "arrivals" / hashlib.sha256(location.encode()).hexdigest()[:16]
        return folder / (location.rstrip("/").rpartition("/")[2].lstrip(".") or "input")

    def budget_notice(self, stage: str | None, revision: int) -> Path:
        """Claimed by whoever tells that the campaign's or a stage's budget, as that plan set it, is spent."""
        return (self.stage(stage) if stage else self.path) / "budget-spent" / f"{revision:06d}"

    def progress_file(self, stage: str) -> Path:
        return self.stage(stage) / "pulse.json"

    def outputs(self, stage: str, generation: int) -> Path:
        """Appears by one rename, when the stage is done."""
        return self.artifacts / generation_name(stage, generation)

    def held_checkpoint(self, stage: str, generation: int, step: int) -> Path:
        """The folder with our copy of a checkpoint that another stage reads."""
        return self.held / f"{generation_name(stage, generation)}@{step}"

    def held_copy(self, stage: str, generation: int, step: int) -> Path | None:
        """The copy itself, if there is one."""
        folder = self.held_checkpoint(stage, generation, step)
        names = sorted(name for name in names_in(folder) if not name.startswith("."))
        names.sort(key=lambda name: not name.endswith(SUFFIX))  # of several files, one has the manifest
        return next((folder / name.removesuffix(SUFFIX) for name in names), None)

    def held_steps(self, stage: str, generation: int) -> list[int]:
        """The steps of which there is a copy."""
        pairs = (name.rpartition("@") for name in names_in(self.held))
        return sorted(int(step) for owner, _, step in pairs if owner == generation_name(stage, generation))

    def checkpoint_folder(self, version: StageVersion) -> Path:
        stage = version.stage
        default = self.stage(stage.name) / generation_name("checkpoints", version.generation)
        return Path(stage.checkpoints.path or default)

    def committed_outputs(self, version: StageVersion) -> dict[str, Artifact]:
        """If their records are lost, they are looked for under the names that the stage gives them."""
        stage, folder = version.stage, self.outputs(version.stage.name, version.generation)
        found = read_outputs(folder)
        for key, output in stage.outputs.items():
            if key not in found and exists(folder / output.name):
                found[key] = TYPES[output.type](folder / output.name, stage.name, None)
        return found

    def has_outputs(self, stage: str, generation: int) -> bool:
        return exists(self.outputs(stage, generation))

    def has_held_copy(self, stage: str, generation: int, step: int) -> bool:
        return exists(self.held_checkpoint(stage, generation, step))

    def has_arrived(self, location: str) -> bool:
        return exists(self.arrival(location))

    def shorten(self, path: Path) -> str:
        """Relative to the run directory where it lies inside, so that the directory can be moved."""
        return str(path.relative_to(self.path) if path.is_relative_to(self.path) else path)

    def manifests(self, stage: str, generation: int) -> Path:
        return self.stage(stage) / generation_name("manifests", generation)

    def checkpoint_manifest(self, stage: str, generation: int, step: int) -> Path:
        return self.manifests(stage, generation) / f"step-{step}.json"

    def steps_with_manifests(self, stage: str, generation: int) -> list[int]:
        names = names_in(self.manifests(stage, generation))
        steps = (name.removeprefix("step-").removesuffix(".json") for name in names)
        return sorted(int(step) for step in steps if step.isdecimal())
