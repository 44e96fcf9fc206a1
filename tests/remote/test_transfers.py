"""Artifacts between sites, through the real Transfer client."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from campaign.artifacts.checksums import sum_files
from campaign.artifacts.lineage import input_lineage, lineage
from campaign.artifacts.manifest import describe, manifest_path
from campaign.artifacts.types import Directory
from campaign.base.disk import read_record, write_record
from campaign.base.errors import CampaignError
from campaign.checkpoints.retention import is_pinned
from campaign.journal.catalog import resolve
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, propose_plan
from campaign.remote.sending import begin_send
from campaign.remote.transfer_client import GlobusTransfer
from campaign.remote.transfers import advance_transfers
from campaign.spec.load import load_plan
from tests.remote.stand_in import FAR, Trouble
from tests.support.campaigns import CAMPAIGN, toy

LOCATION = "far/models/base"


def put_artifact(path):
    (path / "deep").mkdir(parents=True)
    (path / "a.bin").write_text("first")
    (path / "deep/b.bin").write_text("second")
    made = {"campaign_id": "elsewhere", "stage": "pretrain", "generation": 1, **input_lineage([])}
    write_record(manifest_path(path), describe(Directory(path, "pretrain", 9), sum_files(path), made))
    return path


def flip(sent):
    file = next(path for path in sent if path.name == "b.bin")
    file.write_text(file.read_text().upper())


@pytest.fixture
def artifact(globus):
    return put_artifact(globus.far / "models/base")


def declared(project, source=f"globus://{LOCATION}"):
    """What `campaign run` does before it starts any transfer. It lifts failures too."""
    project.write({"train": toy(inputs={"model": source})})
    file = project.folder / "demo.yaml"
    state = State(RunDir.create(project.dir, "demo"))
    declare(state, propose_plan(load_plan(file), file, project.dir), update=True)
    return state


@pytest.mark.slow
def test_a_checkpoint_is_sent_fetched_and_keeps_its_lineage(project, globus):
    project.write({"train": toy("--steps 5")})
    project.run("--detach")
    project.until_settled()
    first = project.dir
    assert (
        project.json("remote", "send", "train@5", "globus://far/in/", "--no-wait")["state"] == "transferring"
    )
    assert is_pinned(project.state(), "train", 1, 5)
    globus.end_transfer()
    assert not (globus.far / "in/step-5").exists()
    assert advance_transfers(project.state()) == ["train@5 is at globus://far/in/step-5."]
    assert sorted(os.listdir(globus.far / "in")) == ["step-5", "step-5.manifest.json"]
    assert not is_pinned(project.state(), "train", 1, 5)
    assert begin_send(project.state(), "train@5", "globus://far/in/", GlobusTransfer()).outcome == {
        "failure": None
    }
    with pytest.raises(CampaignError, match="never overwritten"):
        begin_send(project.state(), "train.result", "globus://far/in/step-5", GlobusTransfer())

    project.dir = project.folder / "runs/second"
    project.write({"tune": toy("--steps 1", inputs={"model": "globus://far/in/step-5"})}, name="second")
    with subprocess.Popen([*CAMPAIGN, "run", "demo.yaml"], stdout=subprocess.DEVNULL) as attached:
        try:
            project.wait(lambda: len(globus.transfers) == 2, "the fetch to start")
            assert (project.stage("tune")["state"], project.stage("tune")["jobs"]) == ("transferring", [])
            globus.end_transfer()
            assert attached.wait(120) == 0
        finally:
            attached.kill()
    [start] = project.trace("start", stage="tune")
    assert json.loads(Path(start["inputs"]["CAMPAIGN_INPUT_MODEL"], "state.json").read_text())["step"] == 5
    family = lineage(resolve(project.state(), "tune.result").manifest())
    assert [(member["name"], member["campaign_id"]) for member in family[1:]] == [
        ("step-5", RunDir(first).id)
    ]


def rewrite_manifest(**fields):
    def spoil(sent):
        write_record(sent[-1], read_record(sent[-1]) | fields)

    return spoil


@pytest.mark.parametrize(
    ("status", "spoil", "cause"),
    [
        ("FAILED", lambda sent: sent[1].unlink(), "quota exceeded"),
        ("SUCCEEDED", flip, "b.bin does not match its checksum"),
        ("SUCCEEDED", lambda sent: sent[1].write_text("sec"), "b.bin has 3 bytes"),
        ("SUCCEEDED", lambda sent: sent[1].unlink(), "b.bin is missing"),
        ("SUCCEEDED", lambda sent: sent[-1].unlink(), "manifest is missing"),
        ("SUCCEEDED", lambda sent: sent[-1].write_text("{"), "manifest cannot be read"),
        ("SUCCEEDED", rewrite_manifest(provenance={}), "manifest is damaged"),
        ("SUCCEEDED", rewrite_manifest(files={"../x": {"size": 0, "xxh3_128": ""}}), "manifest is damaged"),
    ],
)
def test_a_bad_transfer_commits_nothing_and_a_retry_sends_the_rest(
    project, globus, artifact, status, spoil, cause
):
    state = declared(project)
    advance_transfers(state)
    globus.end_transfer(status, spoil)
    [line] = advance_transfers(state)
    assert cause in line
    assert state.status("train") == ("failed", line)
    assert not state.run.arrival(LOCATION).parent.exists()
    assert advance_transfers(state) == []
    assert len(globus.transfers) == 1

    advance_transfers(state := declared(project))
    assert len(globus.end_transfer()) == 1
    assert advance_transfers(state) == [f"globus://{LOCATION} has arrived."]
    assert state.status("train").state == "ready"
    assert sum_files(state.run.arrival(LOCATION)) == sum_files(artifact)


def test_many_tenders_and_a_lost_answer_make_one_task(project, globus, artifact):
    declared(project)
    GlobusTransfer().submission_id()  # logs in
    globus.after["transfer"] = [Trouble(502)] * 3
    with ThreadPoolExecutor() as pool:
        list(pool.map(advance_transfers, [project.state() for _ in range(3)]))
        advance_transfers(project.state())
        assert len(globus.transfers) == 1
        globus.end_transfer()
        list(pool.map(advance_transfers, [project.state() for _ in range(3)]))
    assert project.state().status("train").state == "ready"


def test_passing_troubles_fail_nothing(project, globus, artifact, monkeypatch):
    state = declared(project)
    globus.before["stat"] = [Trouble(502, "ExternalError")]
    assert "has to wait" in advance_transfers(state)[0]
    advance_transfers(state)
    [task] = globus.transfers.values()
    task.update(status="INACTIVE", nice_status="PERMISSION_DENIED")
    assert "held up (PERMISSION_DENIED)" in advance_transfers(state)[0]
    with monkeypatch.context() as patch:
        patch.delenv("GLOBUS_COMPUTE_CLIENT_SECRET")
        assert "campaign remote login" in advance_transfers(state)[0]
    assert state.status("train").state == "transferring"
    globus.end_transfer()
    advance_transfers(state)
    assert state.status("train").state == "ready"


def test_a_tender_killed_before_it_failed_the_stage(project, globus, artifact, monkeypatch):
    state = declared(project)
    advance_transfers(state)
    globus.end_transfer("FAILED")
    with monkeypatch.context() as patch:
        patch.setattr(State, "record", lambda *_, **__: None)
        advance_transfers(state)
    advance_transfers(state)
    assert (state.status("train").state, len(globus.transfers)) == ("failed", 1)


@pytest.mark.parametrize(
    ("source", "collections", "cause"),
    [
        ("globus://far/nothing", None, "nothing at that path"),
        ("globus://fra/models/base", None, "there is no collection fra"),
        (f"globus://{LOCATION}", {"far": FAR}, "add this site's collection"),
    ],
)
def test_what_cannot_start_fails_the_stage(project, globus, artifact, configure, source, collections, cause):
    if collections:
        configure(collections=collections)
    advance_transfers(state := declared(project, source))
    assert state.status("train").state == "failed"
    assert cause in state.status("train").reason


def fetched(project, globus, source):
    advance_transfers(state := declared(project, source))
    globus.end_transfer()
    advance_transfers(state)
    return state


def test_the_type_is_checked(project, globus, artifact):
    state = fetched(project, globus, {"from": f"globus://{LOCATION}", "type": "hf-checkpoint"})
    assert "it is a directory, not a hf-checkpoint" in state.status("train").reason


def test_a_plain_file_needs_no_manifest(project, globus):
    (globus.far / "rows.jsonl").write_text("{}")
    state = fetched(project, globus, f"globus://{FAR}/rows.jsonl")
    assert state.run.arrival(f"{FAR}/rows.jsonl").read_text() == "{}"


def test_a_checkpoint_in_a_far_run_directory_brings_its_manifest(project, globus):
    far = RunDir(globus.far / "run")
    checkpoint = put_artifact(far.stage("pretrain") / "checkpoints/step-9")
    (kept := far.checkpoint_manifest("pretrain", 1, 9)).parent.mkdir()
    shutil.move(manifest_path(checkpoint), kept)
    location = f"far/{checkpoint.relative_to(globus.far)}"
    state = fetched(project, globus, f"globus://{location}")
    assert read_record(manifest_path(state.run.arrival(location))) == read_record(kept)


def test_a_send_that_fails_shows_nothing_and_a_damaged_one_never_leaves(project, globus):
    project.start({"train": toy("--steps 1")})
    project.until_settled()
    state, url = project.state(), "globus://far/result.json"
    for status, news in (("FAILED", "Cannot send"), ("SUCCEEDED", "is at")):
        assert not (globus.far / "result.json").exists()
        begin_send(state, "train", url, GlobusTransfer())
        advance_transfers(state)
        globus.end_transfer(status)
        globus.after["rename"] = [Trouble(502)]  # it is done, and so its repeat is refused
        assert news in advance_transfers(state)[0]
    assert json.loads((globus.far / "result.json").read_text()) == project.result()
    resolve(state, "train").path.write_text("{}")
    with pytest.raises(CampaignError, match="has changed since it was committed"):
        begin_send(state, "train", "globus://far/other.json", GlobusTransfer())


def test_nothing_of_globus_is_loaded_when_nothing_moves(project):
    declared(project, "toy.py")
    script = (
        "import sys, campaign.cli.main; from campaign.remote.transfers import advance_transfers;"
        "from campaign.cli.options import open_campaign;"
        "print(advance_transfers(open_campaign(None)), [name for name in sys.modules if 'globus' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] []\n"
