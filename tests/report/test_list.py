"""`campaign list`, and the index that it reads."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from campaign.chain import job_status
from campaign.journal.index import add_to_index, index_folder, read_index
from campaign.journal.layout import RunDir
from campaign.report.campaigns import list_campaigns
from campaign_providers.jobs import JobInfo
from tests.report.staged import Staged
from tests.support.campaigns import toy


@pytest.fixture(autouse=True)
def own_index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def staged(path):
    campaign = Staged(path)
    campaign.declare()
    add_to_index(campaign.run)
    return campaign


def states(**options):
    return {row["dir"].rpartition("/")[2]: row["state"] for row in list_campaigns(**options)["campaigns"]}


def test_a_campaign_is_listed_once_it_is_run_or_looked_at(project):
    assert "No campaigns" in project.cli("list").stdout
    project.start({"train": toy()}, budget=5)
    status = project.until_settled()
    (row,) = project.json("list")["campaigns"]
    assert (row["dir"], row["state"], row["step"], row["attention"]) == (str(project.dir), "done", 20, [])
    assert row["node_hours"] == status["node_hours"]
    shutil.rmtree(index_folder())
    project.cli("status")
    assert project.cli("list").stdout.splitlines()[1].split()[:4] == ["demo", "done", "train", "20"]


def test_many_may_add_at_once(tmp_path):
    runs = [RunDir.create(tmp_path / str(number), "c") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_to_index, runs * 4))
    entries, problems = read_index()
    assert ({entry.directory for entry in entries}, problems) == ({run.path for run in runs}, [])


def test_moved_deleted_and_damaged_campaigns_hide_no_others(tmp_path):
    for name in ("moved", "deleted", "damaged", "well"):
        staged(tmp_path / name)
    (tmp_path / "moved").rename(tmp_path / "there")
    add_to_index(RunDir(tmp_path / "there"))
    shutil.rmtree(tmp_path / "deleted")
    (tmp_path / "damaged/plans/000001/record.json").write_text("{")
    (index_folder() / "torn.json").write_text('{"format": 1, "dir": 5}')
    (index_folder() / "newer.json").write_text(json.dumps({"format": 99}))
    present = {"damaged": "unreadable", "there": "stalled", "well": "stalled"}
    assert states() == present | {"deleted": "missing"}
    assert len(list_campaigns()["warnings"]) == 2
    assert states(forget_missing=True) == states() == present


def test_a_scheduler_that_does_not_answer_leaves_the_state_unknown(tmp_path, monkeypatch):
    class Silent:
        def status(self, ids):
            return {job: JobInfo(job, "unknown") for job in ids}

    staged(tmp_path / "asked").job(0, 0, is_running=True)
    monkeypatch.setattr(job_status, "scheduler_client", lambda *_: Silent())
    assert states() == {"asked": "unknown"}


def test_a_home_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "state").write_text("not a folder")
    staged(tmp_path / "run")
    assert states() == {}
