"""A local job on disk, and what its files and processes together say about it.

The submitter creates `job.json`, and from then on the runner alone writes it. Others make requests with files
beside it: `cancel`, `release` and `exclude.json`.
"""

import inspect
import json
import os
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from campaign_providers.jobs import Ending, JobInfo, JobState
from campaign_providers.local.processes import PidSpace, ProcessId, end_job, here

VERSION = 1
BEAT_SECONDS = 5.0  # how often a runner touches its record

T = TypeVar("T")


@dataclass(frozen=True)
class JobRecord:
    """The contents of `job.json`."""

    name: str
    mark: str  # in the environment of each of the job's processes
    nodes: int
    walltime: float
    after: str | None
    log: str
    place: PidSpace
    runner: ProcessId
    state: JobState = "queued"
    command: ProcessId | None = None
    hosts: tuple[str, ...] = ()
    deadline: float | None = None
    ending: Ending | None = None
    exit_code: int | None = None


class JobFolder:
    """One job's files. Decides the job's state from its record and from which of its processes live."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        self.file = folder / "job.json"
        self.script = folder / "job.sh"
        self.cancel_file = folder / "cancel"
        self.release_file = folder / "release"
        self._exclusions = folder / "exclude.json"

    def read(self) -> JobRecord | None:
        """None if there is no such job. Raises OSError or ValueError when that cannot be told."""
        try:
            fields = json.loads(self.file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"{self.file} has version {version}, and this program reads {VERSION}")
            fields["place"] = _from_known(PidSpace, fields["place"])
            fields["runner"] = _from_known(ProcessId, fields.pop("keeper"))
            fields["command"] = fields["command"] and _from_known(ProcessId, fields["command"])
            fields["hosts"] = tuple(fields["hosts"])
            return _from_known(JobRecord, fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.file} is not a job record") from error

    def write(self, record: JobRecord) -> None:
        fields = asdict(record)
        fields["keeper"] = fields.pop("runner")  # its stored name
        _replace(self.file, fields)

    def excluded(self) -> list[str]:
        return list(json.loads(self._exclusions.read_bytes())["hosts"])

    def exclude(self, hosts: tuple[str, ...]) -> None:
        _replace(self._exclusions, {"hosts": hosts})

    def info(self) -> JobInfo:
        try:
            return self._info()
        except (OSError, ValueError) as error:
            return JobInfo(self.id, "unknown", reason=str(error))

    def _info(self) -> JobInfo:
        # In this order: a runner records its start and then looks for `cancel`, so one of us sees the other.
        cancelled = self.cancel_file.exists()
        record = self.read()
        if record is None:
            return JobInfo(self.id, "ended", reason="no such job")
        if record.state == "ended":
            return JobInfo(self.id, "ended", record.name, record.ending, record.exit_code)
        if cancelled and record.state == "queued":
            return JobInfo(self.id, "ended", record.name, "cancelled")
        if not _is_visible(record):
            return self._info_without_pids(record)
        if record.runner.alive or (record.command and record.command.alive):
            reason = f"after {record.after}" if record.state == "queued" and record.after else ""
            return JobInfo(self.id, record.state, record.name, reason=reason)
        if self.read() != record:  # the runner wrote its last record between our two reads
            return self._info()
        ending: Ending = "cancelled" if cancelled else "failed"
        return JobInfo(self.id, "ended", record.name, ending, reason="its runner process died")

    def _info_without_pids(self, record: JobRecord) -> JobInfo:
        if record.place.host == here().host:
            # With the same boot it is another container, which may still be there.
            silent = time.time() - self.file.stat().st_mtime > 12 * BEAT_SECONDS
            if record.place.boot != here().boot or silent:
                return JobInfo(self.id, "ended", record.name, "node-failure", reason="the machine restarted")
        return JobInfo(self.id, "unknown", record.name, reason=f"it was started on {record.place.host}")

    def enforce_without_runner(self) -> None:
        """If the runner was killed, end the job's processes when it would have."""
        record = self.read()
        if not record or record.state != "running" or not _is_visible(record) or record.runner.alive:
            return
        if not record.command or not record.command.alive:
            end_job(record.mark, None)  # the session's number may be someone else's by now
        elif self.cancel_file.exists() or time.time() >= (record.deadline or 0):
            end_job(record.mark, record.command.pid)


def _from_known(kind: type[T], fields: dict[str, Any]) -> T:
    """Passes over the fields that a later release has added."""
    known = inspect.get_annotations(kind)
    return kind(**{name: value for name, value in fields.items() if name in known})


def _is_visible(record: JobRecord) -> bool:
    """Whether the job's pids can be checked from this process."""
    there = record.place
    if there.boot:  # the same kernel and pids, even if the host was renamed
        return (there.boot, there.namespace) == (here().boot, here().namespace)
    return there == here()


def _replace(path: Path, fields: dict[str, object]) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x") as file:
            json.dump({"version": VERSION, **fields}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
