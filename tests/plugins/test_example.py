"""The example package, installed apart from ours, and used through the command line."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.campaigns import CAMPAIGN
from tests.trainers.holding import hold_before_save

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"

pytestmark = [
    pytest.mark.xdist_group("plugin"),
    pytest.mark.skipif(sys.platform != "linux", reason="the example's scheduler uses setsid"),
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(EXAMPLE, folder / "source", ignore=shutil.ignore_patterns("runs", "build", "*.egg-info"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        folder / "target",
        folder / "source",
    ]
    done = subprocess.run(install, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "target"


@pytest.fixture
def installed(project, target):
    """A project whose commands see the package. The test's own process does not."""
    project.use({"PYTHONPATH": str(target)})
    shutil.copy(EXAMPLE / "demo" / "count.yaml", project.folder)
    project.dir = project.folder / "runs" / "count"
    yield project
    if project.dir.exists():
        project.cli("stop", "--now", "--dir", project.dir, code=None)
    project.dir = project.folder / "closed"  # this process could not reach the plugin's jobs


def stage(project):
    return project.json("status", "--dir", project.dir, code=None)["stages"]["train"]


def ticks(project):
    text = "".join(log.read_text() for log in sorted(project.dir.glob("stages/train/logs/*")))
    return [int(step) for step in re.findall(r"^tick (\d+)/", text, re.MULTILINE)]


@pytest.mark.slow
def test_a_campaign_resumes_after_its_whole_job_is_killed(installed):
    hold_before_save(installed, "snap_000030")
    installed.cli("run", "count.yaml", "--detach")
    installed.wait(lambda: max(ticks(installed), default=0) >= 25, "two checkpoints")
    installed.wait(lambda: len(list(installed.dir.glob("local/spool/*/lock"))) == 2, "the successor")
    os.kill(installed.supervisor().pid, signal.SIGKILL)
    installed.wait(lambda: list(installed.dir.glob("local/spool/*/end"))[1:], "both jobs to end")

    train = stage(installed)
    assert train["state"] == "done", installed.notes()
    assert json.loads(Path(train["outputs"]["result"]).read_text()) == {"step": 100, "sum": 5050}
    assert ticks(installed).count(1) == 1
    attempts = installed.state().history.stages["train"].attempts
    assert [attempt.hosts for attempt in attempts] == [attempts[0].hosts] * 2
    assert list(attempts[0].hosts) == ["slot1", "slot2"]
    kept = sorted(int(path.name[5:]) for path in installed.dir.rglob("snap_*"))
    assert kept == [10, 90, 100]  # the two newest, and one to roll back to


def test_stop_empties_its_queue_and_a_missing_plugin_is_named(installed, monkeypatch):
    installed.cli("run", "count.yaml", "--detach", "--set", "train.with.steps=100000")
    installed.wait(lambda: ticks(installed), "a step")
    with monkeypatch.context() as without:
        without.delenv("PYTHONPATH")
        assert "unknown scheduler 'spool'" in installed.cli("status", "--dir", installed.dir, code=1).stderr
        assert "unknown site spool" in installed.cli("check", "count.yaml", code=2).stderr
    installed.cli("stop", "--dir", installed.dir)
    train = stage(installed)
    assert train["state"] == "stopped"
    assert {job["state"] for job in train["jobs"]} == {"ended"}


def test_check_and_the_schema_know_it(installed):
    assert "campaign.chain.job" in installed.json("check", "count.yaml")["stages"]["train"]["script"]
    refusal = installed.cli("check", "count.yaml", "--set", "train.with.steps=0", code=2).stderr
    assert "steps" in refusal
    definitions = json.loads(installed.cli("schema").stdout)["$defs"]
    keys, name = definitions["SiteKeys"]["anyOf"]
    assert "spool" in keys["properties"]["scheduler"]["anyOf"][0]["enum"]
    assert "spawn" in keys["properties"]["launcher"]["anyOf"][0]["enum"]
    assert "spool" in name["examples"]
    assert "count" in definitions["StageKeys"]["properties"]["recipe"]["examples"]


@pytest.mark.slow
def test_doctor_passes_on_it(installed):
    report = installed.json("doctor", "--site", "spool")
    assert (report["site"], report["ok"]) == ("spool", True)


def test_launch_recognises_its_job(installed):
    job = installed.root / "spool" / "7"
    job.mkdir(parents=True)
    (job / "allocation").write_text(json.dumps({"hosts": ["slot4", "slot9"], "deadline": None}))
    command = [*CAMPAIGN, "launch", "--", "sh", "-c", 'echo "rank $SPAWN_RANK on $CAMPAIGN_HOST"']
    done = subprocess.run(command, env=os.environ | {"SPOOL_JOB": str(job)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(re.findall(r"rank \d on \w+", done.stdout)) == ["rank 0 on slot4", "rank 1 on slot9"]


@pytest.mark.slow
def test_its_own_tests_run_the_contract_suite(installed):
    shutil.copytree(EXAMPLE / "tests", installed.root / "tests")
    command = [sys.executable, "-m", "pytest", "-q", "tests", "--basetemp", installed.root / "jobs"]
    done = subprocess.run(command, cwd=installed.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 16
