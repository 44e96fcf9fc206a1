"""A local job on disk, and what its files and processes together say about it.

The submitter creates `job.json`, and from then on the runner alone writes it. Others make requests with files
beside it: `cancel`, `release` and `exclude.json`. The first release refuses new fields in the record, so the
time of the job's end is in `ended.json`.
"""

import inspect
import json
import logging
import os
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from campaign_providers.jobs import Ending, JobInfo, JobState
from campaign_providers.local.processes import PidSpace, ProcessId, end_job, here
from campaign_providers.tolerance import tolerating

VERSION = 1
BEAT_SECONDS = 5.0  # how often a runner touches its record

log = logging.getLogger(__name__)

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
        self._end = folder / "ended.json"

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

    def write_last(self, record: JobRecord, ended: float) -> None:
        with tolerating(log, "record when the job ended", OSError):
            _replace(self._end, {"time": ended})
        self.write(record)

    def _ended_at(self) -> float | None:
        with tolerating(log, "read when the job ended", FileNotFoundError, ValueError, KeyError):
            return float(json.loads(self._end.read_bytes())["time"])
        return None

    def _submitted_at(self) -> float | None:
        with tolerating(log, "read when the job was submitted", FileNotFoundError):
            return self.script.stat().st_mtime
        return None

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
        info = self._state(record, cancelled)
        if info is None:
            return self._info()
        return replace(
            info,
            nodes=record.nodes,
            submitted=self._submitted_at(),
            expected_start=self._expected_start(record) if info.state == "queued" else None,
            started=record.deadline - record.walltime if record.deadline else None,
            deadline=record.deadline if info.state == "running" else None,
            ended=self._ended_at() if record.state == "ended" else None,
        )

    def _expected_start(self, record: JobRecord) -> float | None:
        """A job waits only for its predecessor, which ends by its deadline."""
        before = JobFolder(self.folder.parent / record.after).read() if record.after else None
        return before.deadline if before and before.state == "running" else None

    def _state(self, record: JobRecord, cancelled: bool) -> JobInfo | None:
        """None if the record has changed since it was read."""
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
            return None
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
