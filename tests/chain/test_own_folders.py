"""Branches, and stages whose outputs would mix, get a working folder each."""

import shutil
import subprocess
from pathlib import Path

import pytest

from campaign.base.errors import BadInput
from campaign.chain.environment import shared_workdir, workdir
from campaign.chain.stage_run import StageRun
from campaign.journal.events import AttemptStarted
from campaign.plan.branch import branch
from campaign.plan.folder_mirror import MOST_ENTRIES, prepare_own_folder
from campaign.plan.source_repair import prepare_source
from tests.support.plans import contents, freeze, put, taking

LARGE = "x" * (2 << 20)


def prepared(state, name):
    """The stage's working folder, as its next attempt finds it."""
    state.refresh()
    version = state.plans.stages[name]
    prepare_source(state.run, version)
    prepare_own_folder(StageRun(state, version))
    return workdir(state.run, version)


def branched(project, stage, overrides=()):
    state = freeze(project, {"train": stage})
    branch(state, "train@20", "train", "b", overrides)
    return state, prepared(state, "train")


def apart(state):
    return {name for name, version in state.plans.stages.items() if version.own_folder}


@pytest.mark.slow
def test_real_jobs_of_one_script_commit_their_own_files(project):
    script = """
        test ! -e out/checkpoint-1 || exit 3
        mkdir -p out/checkpoint-1 out/final $CAMPAIGN_CHECKPOINTS/step-1
        echo 1 > $CAMPAIGN_CHECKPOINTS/step-1/weights; touch $CAMPAIGN_CHECKPOINTS/step-1/.complete
        echo $CAMPAIGN_STAGE $(cat made/rows) ${CAMPAIGN_INPUT_START_FROM##*/} > out/final/$CAMPAIGN_STAGE"""
    put(project.folder, {"train.sh": script})
    stage = taking("out/final", "directory", "bash train.sh", after="prepare", limits={"repeats": 1})
    project.write({"prepare": {"command": "mkdir made; echo rows > made/rows"}, "a": stage, "b": stage})
    assert "in its own working folder, as a writes" in project.cli("check", "demo.yaml").stdout
    project.run()
    assert "start_from" in project.cli("branch", "a@1", "--like", "a", "--name", "c").stdout
    stages = project.until_settled()["stages"]
    found = [contents(Path(stages[name]["outputs"]["hf"])) for name in "abc"]
    assert found == [{"a": "a rows\n"}, {"b": "b rows\n"}, {"c": "c rows step-1\n"}]


def test_a_branch_reads_what_stages_left_but_neither_sees_nor_changes_their_saves(project):
    put(project.folder, {"train.py": "../beside", "../beside": "above", "corpus/big": LARGE})
    state, shared = branched(project, taking("out/final", command="train --teacher kept/checkpoint-7"))
    saves = ["out/checkpoint-20/model.pt", "out/final/config.json", "out/latest", "ckpt.pt", "logs/last.ckpt"]
    left = {"made/tokens.bin": LARGE, "out/log": "parent", "kept/checkpoint-7/model.pt": "named"}
    put(shared, left | dict.fromkeys(saves, "parent"))
    own = prepared(state, "b")
    readable = left | {"../beside": "above", "corpus/big": LARGE}
    assert {name: (own / name).read_text() for name in readable} == readable
    assert [name for name in saves if (own / name).exists()] == []
    before = contents(shared)
    put(own, dict.fromkeys([*saves, "out/log"], "branch"))
    assert contents(shared) == before
    put(shared, {"out/log": "parent, later", "late.txt": "1"})
    prepared(state, "b")
    put(shared, {"late.txt": "22"})
    prepared(state, "b")
    assert {(own / name).read_text() for name in (*saves, "out/log")} == {"branch"}
    assert (own / "late.txt").read_text() == "22"


def test_an_output_folder_that_is_linked_to_the_users_is_not_shared(project):
    put(project.folder, {"out/checkpoint-20/model.pt": "parent", "out/final/model.pt": "parent"})
    put(project.folder, {".gitignore": "out"})
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    state, _ = branched(project, taking("out/final"))
    own = prepared(state, "b")
    assert list((own / "out").iterdir()) == []
    put(own, {"out/final/model.pt": "branch"})
    assert (project.folder / "out/final/model.pt").read_text() == "parent"


def test_a_folder_of_the_users_in_which_an_adapter_saw_saves_is_not_shared(project):
    put(project.folder, {"out/checkpoint-20/model.pt": "parent", ".gitignore": "out"})
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    state, shared = branched(project, {"command": "true"})
    assert (shared / "out").is_symlink()
    saves = state.run.checkpoint_folder(state.plans.stages["train"])
    saves.mkdir(parents=True)
    (saves / "checkpoint-20").symlink_to(shared / "out/checkpoint-20")
    assert list((prepared(state, "b") / "out").iterdir()) == []


def test_a_relative_checkpoint_path_leads_to_the_branchs_own_folder(project):
    state, shared = branched(project, taking("out/final", checkpoints={"path": "out"}))
    branch(state, "b@30", "b", "c")
    assert (shared / "out").resolve() == project.folder / "out"
    for name in "bc":
        assert (prepared(state, name) / "out").resolve() == state.run.stage(name) / "checkpoints"


@pytest.mark.parametrize("lost", ["shared", "own", "both", "record"])
def test_it_follows_a_repair_and_an_update(project, lost):
    source = {"train.py": "1", "lib/model.py": "1", "settings.yaml": "1", "gone.py": "1"}
    put(project.folder, source | {"big": LARGE})
    state, shared = branched(project, {"command": "true"})
    own, record = prepared(state, "b"), state.run.own_folder("b", 1) / "copies.json"
    for folder in {"shared": [shared], "own": [own], "both": [shared, own]}.get(lost, ()):
        shutil.rmtree(folder)
    if lost == "record":
        record.unlink()
    assert source.items() | {("big", LARGE)} <= contents(prepared(state, "b")).items()
    put(own, {"out/checkpoint-25/model.pt": "branch"})
    put(project.folder, dict.fromkeys(source, "two"))
    (project.folder / "gone.py").unlink()
    assert prepared(freeze(project, {"train": {"command": "true"}}, update=True), "b") == own
    now = contents(own)
    assert [now.get(name) for name in (*source, "out/checkpoint-25/model.pt")] == [
        *["two"] * 3,
        None,
        "branch",
    ]


def test_a_large_source_is_linked(project):
    files = {f"lib/{package}/{module}.py": "code" for package in range(15) for module in range(100)}
    put(project.folder, files)
    state, _ = branched(project, {"command": "true"})
    put(prepared(state, "train"), {"logs/version_0/checkpoints/step=5.ckpt": ""})
    own = prepared(state, "b")
    assert list((own / "logs/version_0/checkpoints").iterdir()) == []
    assert all((own / name).read_text() == "code" for name in files)
    assert sum(not path.is_symlink() for path in own.rglob("*")) <= MOST_ENTRIES


def test_a_branch_that_is_run_again_gets_a_new_folder(project):
    state, shared = branched(project, {"command": "true"})
    put(prepared(state, "b"), {"out/checkpoint-25/model.pt": ""})
    state = freeze(project, {"train": {"command": "true"}}, rerun=["b"])
    assert not (prepared(state, "b") / "out").exists()
    assert shared_workdir(state.run, state.plans.stages["b"]) == shared


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (taking("out/a"), taking("out/b"), set()),
        (taking("out"), taking("./out/", after="a"), {"b"}),
        (taking("out"), taking("out/final"), {"b"}),
        (taking("out"), taking("out/scores", after="a"), set()),
        (taking("out"), taking("out/scores", inputs={"model": "a@5"}), {"b"}),
        (taking("out/final"), taking("out/final", checkpoints={"path": "out"}), {"a"}),
        ({"command": "true"}, taking("scores", inputs={"model": "a@every:5"}), {"b"}),
        ({"command": "true"}, {"command": "true", "inputs": {"model": "a@every:5"}}, set()),
    ],
)
def test_which_stages_are_kept_apart(project, first, second, expected):
    assert apart(freeze(project, {"a": first, "b": second})) == expected


def test_a_stage_that_has_started_keeps_its_folder(project):
    state = freeze(project, {"b": taking("out"), "c": taking("other")})
    for name in "bc":
        started = AttemptStarted(
            attempt=1, revision=1, hosts=("n",), spares=(), resumed_from=None, without_heartbeat=0
        )
        StageRun(state, state.plans.stages[name]).record(started)
    stages = {"a": taking("out"), "b": taking("out"), "c": taking("other")}
    assert apart(freeze(project, stages, update=True)) == {"a"}
    with pytest.raises(BadInput, match="has started in the working folder that stages share"):
        freeze(project, stages | {"c": taking("out")}, update=True)
    assert apart(freeze(project, stages | {"c": taking("out")}, update=True, rerun=["c"])) == {"a", "c"}
