"""A storage error at any file call of a load or a save costs time, and never a checkpoint."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import shutil
import traceback

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from campaign.base import clock, storage
from campaign.base.diagnosis import Cause
from campaign.logs.reader import LogReader
from campaign.train import Checkpointer, CheckpointFailed, CheckpointUnreadable, outages, reader, setup
from tests.support.clock import FakeClock
from tests.train.ranks import Job
from tests.train.toy import flip_bit, names

pytestmark = pytest.mark.torch

_ERRORS = [OSError(code, "") for code in sorted(errno.errorcode)]
PASSING = [error.errno for error in _ERRORS if storage.may_pass(error) and not storage.is_full(error)]


class Outage:
    """File call number `at` under `folder` fails, and so does each later one for `seconds`."""

    def __init__(self, folder, at, seconds, code=errno.EIO):
        self.folder, self.at, self.seconds, self.code = str(folder), at, seconds, code
        self.calls, self.began = 0, None

    def meet(self, path):
        if isinstance(path, int) or not str(path).startswith(self.folder):
            return
        self.calls += 1
        if self.calls == self.at:
            self.began = clock.monotonic()
        elif self.began is None or clock.monotonic() >= self.began + self.seconds:
            return
        raise OSError(self.code, os.strerror(self.code), str(path))

    @contextlib.contextmanager
    def injected(self):
        outage, real_open = self, io.open

        def failing(function):
            def call(path=".", *arguments, **keywords):
                outage.meet(path)
                return function(path, *arguments, **keywords)

            return call

        class Reading(io.FileIO):
            def readinto(self, buffer):
                outage.meet(self.name)
                return super().readinto(buffer)

            def read(self, size=-1):
                outage.meet(self.name)
                return super().read(size)

        def opening(path, mode="r", *arguments, **keywords):
            return Reading(path) if mode == "rb" else real_open(path, mode, *arguments, **keywords)

        with pytest.MonkeyPatch.context() as patch, clock.replaced_by(FakeClock()):
            for name in ("stat", "listdir", "scandir", "open", "mkdir", "rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            for module in (io, builtins):
                patch.setattr(module, "open", failing(opening))
            yield self


def filled(value):
    model = nn.Linear(64, 64, bias=False)  # larger than a read buffer, so that torch.load itself reads
    nn.init.constant_(model.weight, value)
    return model


def save(folder, *steps):
    for step in steps:
        with Checkpointer(filled(step), folder=folder) as checkpointer:
            checkpointer.save(step)


def load(folder):
    model = filled(0)
    with Checkpointer(model, folder=folder) as checkpointer:
        step = checkpointer.load()
    assert (model.weight == step).all()
    return step


def fail_each_call_of_a_load(folder, failing_rank=0):
    """Returns the number of calls. No shard fits in memory, so each is read again after its hash."""
    rank = setup().rank if "RANK" in os.environ else 0
    save(folder, 1, 2)
    model = filled(0)
    checkpointer = Checkpointer(model, folder=folder)
    patch = pytest.MonkeyPatch()
    patch.setattr(reader, "SPARE_BYTES", -(1 << 30))
    with Outage(folder, 0, 0).injected() as counted:
        checkpointer.load()
    calls = torch.tensor(counted.calls)
    if "RANK" in os.environ:
        torch.distributed.broadcast(calls, failing_rank)
    for at, (seconds, code) in itertools.product(range(int(calls)), [(0, errno.ESTALE), (20, errno.EIO)]):
        nn.init.zeros_(model.weight)
        with Outage(folder, at + 1 if rank == failing_rank else 0, seconds, code).injected() as outage:
            assert checkpointer.load() == 2
        assert (outage.began is not None) == (rank == failing_rank)
        assert (model.weight == 2).all()
    checkpointer.close()
    patch.undo()
    return int(calls)


def test_a_load_outwaits_an_error_at_each_of_its_file_calls(tmp_path):
    assert fail_each_call_of_a_load(tmp_path) > 20
    assert names(tmp_path) == ["step-1", "step-2"]


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_the_other_rank_waits_too(tmp_path, failing_rank):
    assert min(Job(2, fail_each_call_of_a_load, tmp_path, failing_rank).results()) > 10
    assert names(tmp_path) == ["step-1", "step-2"]


def test_real_damage_is_still_found_whichever_call_fails(tmp_path):
    save(tmp_path / "original", 1, 2)
    flip_bit(tmp_path / "original/step-2/__0_0.distcp")
    for at in itertools.count(1):
        folder = shutil.copytree(tmp_path / "original", tmp_path / str(at))
        with Outage(folder, at, 3).injected() as outage:
            assert load(folder) == 1
        assert [name[:15] for name in names(folder)] == [".damaged-step-2", "step-1"]
        if outage.began is None:
            break


@pytest.mark.parametrize(
    "code", [errno.EUCLEAN, errno.EACCES] if hasattr(errno, "EUCLEAN") else [errno.EACCES]
)
def test_an_error_that_lasts_is_raised_as_itself_from_each_call(tmp_path, code):
    save(tmp_path, 1, 2)
    with Outage(tmp_path, 0, 0).injected() as counted:
        load(tmp_path)
    for at in range(counted.calls):
        with Outage(tmp_path, at + 1, 60, code).injected(), pytest.raises(OSError, match=os.strerror(code)):
            load(tmp_path)
    assert names(tmp_path) == ["step-1", "step-2"]


def test_a_file_that_seems_missing_once_is_no_damage(tmp_path):
    save(tmp_path, 1, 2)
    for at in itertools.count(1):
        with Outage(tmp_path / "step-2", at, 0, errno.ENOENT).injected() as outage:
            assert load(tmp_path) == 2
        if outage.began is None:
            break


def test_a_node_that_lacks_the_mount_does_not_blame_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMPAIGN_CHECKPOINTS", str(tmp_path / "mount"))
    monkeypatch.setenv("CAMPAIGN_RESUME", str(tmp_path / "mount/step-2"))
    with pytest.raises(FileNotFoundError):
        load(None)
    (tmp_path / "mount").mkdir()
    with pytest.raises(CheckpointUnreadable, match="the folder is missing"):
        load(None)


def test_an_error_that_dcp_has_wrapped_is_waited_out(tmp_path, monkeypatch):
    save(tmp_path, 1, 2)
    inner = RuntimeError("cannot read the shard")
    inner.__cause__ = OSError(errno.EIO, "Input/output error")
    errors, read_data = [CheckpointException("read", {0: (inner, None)})] * 3, FileSystemReader.read_data

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return read_data(*arguments)

    monkeypatch.setattr(FileSystemReader, "read_data", flaky)
    with clock.replaced_by(FakeClock()):
        assert load(tmp_path) == 2


def cause_of(log):
    log_reader = LogReader()
    log_reader.feed(log.encode())
    return log_reader.diagnose(1).cause


@pytest.mark.parametrize("code", PASSING, ids=errno.errorcode.get)
def test_a_wait_that_runs_out_is_diagnosed_as_storage(tmp_path, capfd, code):
    save(tmp_path, 1)
    with Outage(tmp_path, 3, 1e9, code).injected(), pytest.raises(storage.StorageUnavailable) as raised:
        load(tmp_path)
    assert "has waited 20m" in str(raised.value)
    assert (
        cause_of(capfd.readouterr().err + "".join(traceback.format_exception(raised.value))) is Cause.STORAGE
    )
    assert names(tmp_path) == ["step-1"]


def load_while_rank_1_has_no_storage(folder):
    rank = setup().rank
    save(folder, 1)
    with Outage(folder, rank, 1e9).injected():
        load(folder)


def test_a_wait_that_runs_out_on_one_rank_ends_all(tmp_path):
    for line in Job(2, load_while_rank_1_has_no_storage, tmp_path).errors():
        assert "StorageUnavailable: rank 1 has waited 20m" in line


def test_a_wait_is_told_to_the_job_and_does_not_explain_a_later_crash(tmp_path, capfd, monkeypatch):
    save(tmp_path, 1)
    reported = []
    monkeypatch.setattr(outages, "report", lambda _: reported.append(clock.monotonic()))
    with Outage(tmp_path, 3, 600).injected():
        load(tmp_path)
    assert reported[-1] >= 600 - storage.LONGEST_PAUSE_SECONDS
    assert max(new - old for old, new in itertools.pairwise(reported)) < storage.LONGEST_PAUSE_SECONDS + 0.01
    said = capfd.readouterr().err
    assert said.count("Rank 0 waits for storage") == 1
    crash = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nOwnError: no\n'
    assert cause_of(said + crash) is cause_of(crash) is Cause.SOFTWARE


@pytest.mark.parametrize("step", [2, 3], ids=["over the newest", "a new one"])
def test_a_save_that_meets_an_error_at_any_call_leaves_only_whole_checkpoints(tmp_path, step):
    save(tmp_path / "original", 1, 2)
    outwaited = 0
    for at in itertools.count(1):
        folder = shutil.copytree(tmp_path / "original", tmp_path / str(at))
        newest = 2
        with Outage(folder, at, 30).injected() as outage:
            try:
                save(folder, step)
                newest, outwaited = step, outwaited + 1
            except CheckpointFailed as error:
                assert cause_of(f"CheckpointFailed: {error}\n") is Cause.STORAGE  # noqa: PT017
        assert load(folder) == newest
        assert {name for name in names(folder) if name[0] != "."} == {"step-1", "step-2", f"step-{newest}"}
        if outage.began is None:
            break
    assert outwaited > 5
