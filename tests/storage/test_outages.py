"""Storage fails under real jobs of the local scheduler, and comes back. Nothing may be lost for that."""

import contextlib
import dataclasses
import errno
import os
import subprocess
import sys

import psutil
import pytest

from campaign.base.job_log import MOST_BYTES_HELD, JobLog
from campaign_providers.jobs import JobRequest
from campaign_providers.local.client import LocalScheduler
from campaign_providers.script import job_script
from tests.support.campaigns import toy
from tests.support.toy import expected

HF_TRAINER = """
import json, os, pathlib, sys, time
if os.environ["CAMPAIGN_RESUME"]:
    sys.exit(os.environ["CAMPAIGN_ATTEMPT"] == "2")  # a failure that the outage did not cause
for step in (10, 20, 30):
    folder = pathlib.Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"checkpoint-{step}")
    folder.mkdir()
    for name in ("pytorch_model.bin", "optimizer.pt", "scheduler.pt"):
        (folder / name).write_text("weights")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
sys.exit(1)
"""


def until_tried(project, storage, times, operation, path):
    """Until that many such calls have been made, which shows that their caller waits."""
    storage.record_calls()
    project.wait(
        lambda: sum(call.operation == operation and path in call.path for call in storage.calls()) >= times,
        f"{times} calls to {operation} {path}",
    )


def finish(project):
    project.gate.touch()
    status = project.until_settled()
    assert (status["state"], status["excluded"]) == ("done", []), project.notes()
    assert not list(project.dir.glob("stages/*/set-aside/*"))
    return status["stages"]["train"]["attempts"]


@pytest.mark.slow
def test_checkpoints_that_cannot_be_read_just_now_are_kept_and_resumed_from(project, storage):
    (project.folder / "hf.py").write_text(HF_TRAINER)
    project.start({"train": {"command": f"python hf.py {project.gate}"}})
    project.wait(lambda: list(project.dir.glob("stages/train/manifests/*30*")), "the last checkpoint")
    with storage.failing(operations=["read"], path="/checkpoints/"):
        project.gate.touch()
        until_tried(project, storage, 6, "read", "/checkpoints/")
    attempts = finish(project)
    assert [attempt["resumed_from"] for attempt in attempts] == [None, 30, 30]
    assert [attempt["scope"] == "storage" for attempt in attempts] == [True, False, False]


@pytest.mark.slow
def test_a_probe_that_fails_on_most_nodes_for_a_while_excludes_none(project):
    tries = project.root / "tries"
    probe = f'[ $CAMPAIGN_HOST = node1 ] || {{ echo >>{tries}; [ "$(wc -l <{tries})" -gt 9 ]; }}'
    project.start({"train": toy("--steps 5", nodes=4, probe=probe)})
    assert [len(attempt["hosts"]) for attempt in finish(project)] == [4]
    assert len(tries.read_text()) > 9


def test_an_outage_across_a_jobs_end_loses_neither_the_result_nor_the_next_stage(project, storage):
    train = toy(f"--pace 0.1 --until {project.gate}")
    train["command"] += (
        f" && touch {project.root}/trained && until [ -e {project.root}/go ]; do sleep 0.1; done"
    )
    project.start({"train": train, "next": toy("--steps 1", after="train")})
    project.until_saved()
    project.gate.touch()
    project.wait((project.root / "trained").exists, "the last step")

    def trainer_runs():
        return any("toy.py" in " ".join(p.info["cmdline"] or ()) for p in project.processes())

    with storage.failing(operations=["open", "stat", "list", "change"]):
        (project.root / "go").touch()
        project.wait(lambda: "Storage fails" in project.notes() and not trainer_runs(), "the job to wait")
    assert len(finish(project)) == 1
    assert project.result()["value"] == expected(project.result()["step"])


@pytest.mark.slow
def test_a_successor_whose_turn_comes_in_an_outage_goes_on_with_the_training(project, storage):
    project.start({"train": toy(f"--pace 0.1 --until {project.gate}")})
    first = project.until_saved()
    with storage.failing(errno.ESTALE):
        project.supervisor().kill()
        until_tried(project, storage, 4, "open", "/.job.json.")
    assert project.until_saved(attempt=2).slot == first.slot + 1
    finish(project)
    assert project.result()["value"] == expected(project.result()["step"])


def request_in(folder, **keys):
    command = (sys.executable, "-c", "print('it ran')")
    return JobRequest(
        name="a", command=command, log=folder / "log", workdir=folder, nodes=1, walltime=60, **keys
    )


@pytest.mark.parametrize("error", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.ETIMEDOUT])
def test_a_job_script_waits_for_its_folder(project, storage, error):
    with storage.failing(error):
        job = subprocess.Popen(["bash", "-c", job_script(request_in(project.folder))], cwd="/")
        project.wait(lambda: job.poll() is not None or is_sleeping(job), "the script to wait")
    assert (job.wait(), (project.folder / "log").read_text()) == (0, "it ran\n")


def is_sleeping(job):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(child.name() == "sleep" for child in psutil.Process(job.pid).children())
    return False


def test_a_job_script_does_not_wait_for_a_folder_that_is_gone(tmp_path):
    script = job_script(request_in(tmp_path / "Input/output error"))
    assert subprocess.run(["bash", "-c", script], timeout=60).returncode == 1


def test_a_local_job_whose_record_cannot_be_read_has_not_ended(project, storage):
    scheduler = LocalScheduler(project.folder / "jobs")
    wait = ("sh", "-c", f"until [ -e {project.gate} ]; do sleep 0.1; done")
    first = scheduler.submit(dataclasses.replace(request_in(project.folder), command=wait))
    second = scheduler.submit(request_in(project.folder, after=first))

    def states():
        return [info.state for info in scheduler.status([first, second]).values()]

    project.wait(lambda: states()[0] == "running", "the first job")
    with storage.failing(path=f"/jobs/{first}/"):
        until_tried(project, storage, 6, "stat", f"/jobs/{first}/cancel")
        assert states() == ["running", "queued"]
    with storage.failing(path=f"/jobs/{second}/", operations=["read", "write"]):
        project.gate.touch()
        until_tried(project, storage, 3, "read", "exclude.json")
    project.wait(lambda: states() == ["ended", "ended"], "both jobs to end")
    assert [info.ending for info in scheduler.status([first, second]).values()] == ["completed"] * 2


def test_a_job_log_is_reopened_and_gets_what_was_held(tmp_path, monkeypatch, fake_clock):
    log, write = JobLog(tmp_path / "log"), os.write
    log.write(b"before\n")
    stale, away = {log._descriptor}, True

    def write_unless_stale(descriptor, data):
        if descriptor != 2 and (away or descriptor in stale):
            raise OSError(errno.ESTALE, "Stale file handle")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_unless_stale)
    flood = b"x" * MOST_BYTES_HELD + b"\n"
    log.write(flood)
    away = False
    log.write(b"after\n")
    assert (tmp_path / "log").read_bytes() == b"before\n" + flood + b"after\n"
