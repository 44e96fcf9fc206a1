"""The local scheduler, when its own processes and files are harmed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from campaign_providers.jobs import Unanswered
from campaign_providers.local.processes import ProcessId
from campaign_providers.local.state import JobFolder
from tests.providers.bench import is_gone, on
from tests.support.local_runner import jump_ahead
from tests.support.waiting import wait_for

pytestmark = on("local")

SUBMIT_AND_DIE = """
import os, pathlib, signal
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobRequest
here = pathlib.Path.cwd()
command = ("sh", "-c", "until [ -e gate ]; do sleep 0.1; done; echo $MINE")
request = JobRequest("a", command, 1, 99, here / "log", here)
print(scheduler_client("local", here / "jobs").submit(request), flush=True)
os.killpg(0, signal.SIGKILL)
"""
DAEMON = 'import subprocess; print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)'
DETACH = f"{sys.executable} -c '{DAEMON}'"
ADOPT_SUCCESSOR = """
import ctypes, pathlib, time
from campaign_providers.clients import scheduler_client
from campaign_providers.jobs import JobRequest
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
here = pathlib.Path.cwd()
client = scheduler_client("local", here / "jobs")
request = JobRequest("next", ("true",), 1, 99, here / "log", here, after=client.allocation().job)
print(client.submit(request), flush=True)
time.sleep(300)
"""


def files(bench, job):
    return JobFolder(bench.folder / "jobs" / job)


def kill_runner(bench, job):
    runner = files(bench, job).read().runner
    os.kill(runner.pid, signal.SIGKILL)
    wait_for(lambda: not runner.alive, "the runner to die")


def test_a_job_outlives_its_submitter_and_holds_none_of_its_pipes(bench):
    submitter = subprocess.run(
        [sys.executable, "-c", SUBMIT_AND_DIE],
        cwd=bench.folder,
        env=os.environ | {"MINE": "inherited"},
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    bench.open_gate()
    assert bench.ended(submitter.stdout.strip()).ending == "completed"
    assert (bench.folder / "log").read_text() == "inherited\n"


def test_walltime_sends_term_and_then_kill(bench, monkeypatch):
    jump_ahead(bench.folder, monkeypatch, 300, bench.folder / "trapped")
    job = bench.submit("trap 'echo term' TERM; touch trapped; while :; do sleep 0.1; done", walltime=300)
    assert (bench.ended(job).ending, bench.ended(job).exit_code) == ("walltime", 137)
    assert "term\n" in bench.log(job)


def test_leftovers_end_with_the_job(bench):
    job = bench.submit(f"{DETACH}; env -i sleep 300 & echo $!")
    assert bench.ended(job).ending == "completed"
    assert [is_gone(pid) for pid in bench.log(job).split()] == [True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_successor_is_no_leftover_of_the_job_that_submitted_it(bench):
    first = bench.submit((sys.executable, "-c", ADOPT_SUCCESSOR))
    second = wait_for(lambda: bench.log(first).strip(), "the submission")
    bench.cancel(first)
    assert bench.ended(second).ending == "completed"


def test_a_job_runs_on_without_its_runner_and_its_successor_follows(bench):
    first = bench.start_gated(then=DETACH)
    second = bench.submit(after=first)
    kill_runner(bench, first)
    assert [info.state for info in bench.client.status([first, second]).values()] == ["running", "queued"]
    bench.open_gate()
    assert bench.ended(second).ending == "completed"
    assert bench.info(first).state == "ended"
    assert is_gone(bench.log(first).split()[-1])


def test_cancel_and_walltime_work_without_the_runner(bench):
    cancelled, overdue = bench.start_gated(), bench.start_gated()
    kill_runner(bench, cancelled)
    kill_runner(bench, overdue)
    bench.cancel(cancelled)
    assert bench.info(cancelled).ending == "cancelled"
    files(bench, overdue).write(replace(files(bench, overdue).read(), deadline=1))
    assert bench.ended(bench.submit(after=overdue)).ending == "completed"


def test_concurrent_submissions_get_their_own_ids(bench):
    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda number: bench.submit(f"echo {number}"), range(6)))
    assert [bench.ended(job) and bench.log(job) for job in jobs] == [f"{number}\n" for number in range(6)]


def test_deleting_the_state_folder_ends_its_jobs(bench):
    first = bench.start_gated()
    second = bench.submit("echo ran", after=first)
    running, waiting = files(bench, first).read(), files(bench, second).read()
    # All at once, since the second job starts if only the first has gone.
    shutil.rmtree((bench.folder / "jobs").rename(bench.folder / "deleted"))
    wait_for(lambda: not any(p.alive for p in (running.command, running.runner, waiting.runner)), "their end")
    assert not bench.log(second)
    assert bench.client.find(running.name) == []
    assert not (bench.folder / "jobs").exists()


def test_a_reused_pid_a_reboot_and_another_host(bench):
    job = bench.submit()
    bench.ended(job)
    record = replace(files(bench, job).read(), state="running", ending=None)
    bystander = subprocess.Popen(["sleep", "300"], start_new_session=True)
    try:
        reused = ProcessId(bystander.pid, "0")
        files(bench, job).write(replace(record, runner=reused, command=reused))
        assert bench.info(job).state == "ended"
        bench.cancel(job)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    files(bench, job).write(replace(record, place=replace(record.place, boot="earlier")))
    assert bench.info(job).ending == "node-failure"
    files(bench, job).cancel_file.unlink()
    files(bench, job).write(replace(record, place=replace(record.place, boot="its own", host="elsewhere")))
    assert bench.info(job).state == "unknown"
    with pytest.raises(Unanswered, match="elsewhere"):
        bench.client.find(record.name)


@pytest.mark.parametrize("text", ['{"version": 2}', "[]", ""])
def test_a_record_that_cannot_be_read_is_unknown(bench, text):
    files(bench, "1").folder.mkdir(parents=True)
    files(bench, "1").file.write_text(text)
    assert bench.info("1").state == "unknown"


def test_a_record_may_have_fields_of_a_later_release(bench):
    job = bench.submit()
    ended = bench.ended(job)
    record = json.loads(files(bench, job).file.read_text())
    for part in (record, record["place"], record["keeper"], record["command"]):
        part["added"] = 1
    files(bench, job).file.write_text(json.dumps(record))
    assert bench.info(job) == ended


def test_an_enclosing_batch_job_is_not_the_allocation(bench, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "PBS_JOBID", "PBS_NODEFILE"):
        monkeypatch.setenv(name, "7")
    assert bench.client.allocation() is None
    report = bench.report(bench.submit_reporter(nodes=3, exclude=("node2",)))
    assert {kind: found["hosts"] for kind, found in report.items()} == {"local": ["node1", "node3", "node4"]}


def test_module_works_in_setup_and_sourced_files_may_fail_inside(bench, monkeypatch):
    (bench.folder / "init").mkdir()
    (bench.folder / "init" / "bash").write_text('module() { false; export LOADED="$2"; }; PATH=/usr/bin:/bin')
    (bench.folder / "activate").write_text("false\nexport ACTIVE=yes\n")
    monkeypatch.setenv("MODULESHOME", str(bench.folder))
    monkeypatch.delenv("BASH_FUNC_module%%", raising=False)
    job = bench.submit("echo $LOADED $ACTIVE $PATH", setup=("module load x", "source ./activate"))
    assert bench.ended(job).ending == "completed"
    assert bench.log(job).startswith(f"x yes {os.environ['PATH']}")


def test_it_tells_a_jobs_size_and_times(bench):
    first = bench.start_gated(nodes=3, walltime=200)
    second = bench.submit(after=first)
    running, waiting = bench.info(first), bench.info(second)
    assert (running.nodes, running.ended) == (3, None)
    assert running.submitted <= running.started == pytest.approx(running.deadline - 200, abs=0.01)
    assert (waiting.started, waiting.expected_start) == (None, running.deadline)
    bench.open_gate()
    assert running.started < bench.ended(first).ended <= bench.ended(second).started


def test_the_record_has_no_field_that_the_first_release_would_refuse(bench):
    bench.ended(job := bench.submit())
    known = "version name mark nodes walltime after log place keeper state command hosts deadline ending"
    assert set(json.loads(files(bench, job).file.read_bytes())) == {*known.split(), "exit_code"}
