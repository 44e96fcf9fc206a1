"""Fallback, branching, retention and lineage, with real jobs."""

import json
from pathlib import Path

import pytest

from tests.support.campaigns import toy
from tests.support.toy import expected

READ = 'cp "$CAMPAIGN_INPUT_MODEL/state.json" "$CAMPAIGN_OUTPUT_RESULT"'


def reader(source, **keys):
    return {"command": READ, "inputs": {"model": source}, "outputs": {"result": "metrics"}, **keys}


def saved_steps(project):
    return sorted(int(path.name[5:]) for path in (project.dir / "stages/train/checkpoints").glob("step-*"))


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def fail_at_23(project):
    project.write(
        {"train": toy("--steps 30 --fault raise:23 --fault raise:21:attempt=2", limits={"repeats": 1})}
    )
    project.run(code=1)
    return project.dir / "stages/train/checkpoints"


@pytest.mark.slow
def test_each_kind_of_damage_leads_to_the_checkpoint_before(project):
    folder = fail_at_23(project)
    flip_a_bit(folder / "step-20/state.json")
    (folder / "step-15/state.json").write_text('{"st')
    (folder / "step-25").mkdir()
    for name in ("state.json", ".complete"):
        (folder / "step-25" / name).touch()
    assert [row["ref"] for row in project.json("artifacts", "verify", code=1)["damaged"]] == [
        "train@15",
        "train@20",
    ]
    project.run()
    assert (project.trace("start")[-1]["step"], project.result()["value"]) == (10, expected(30))
    for why in ("does not match its checksum", "has 4 bytes instead of", "state.json is empty"):
        assert why in project.cli("logs", "train").stdout
    assert sorted(path.name for path in folder.with_name("set-aside").iterdir()) == [
        "step-15",
        "step-20",
        "step-25",
    ]


@pytest.mark.slow
def test_it_never_starts_from_step_0_unasked(project):
    for file in fail_at_23(project).glob("*/state.json"):
        flip_a_bit(file)
    assert "--rerun train" in project.run(code=1)["stages"]["train"]["reason"]
    assert len(project.trace("start")) == 2
    project.run("--rerun", "train")
    assert (project.trace("start")[-1]["step"], project.result()["value"]) == (0, expected(30))


def test_a_checkpoint_that_will_not_load_is_set_aside(project):
    refusal = 'echo "CheckpointUnreadable: $CAMPAIGN_RESUME: no" >&2; exit 1'
    command = f'case "$CAMPAIGN_RESUME" in *step-10) {refusal};; esac; python toy.py --fault kill:13'
    project.write({"train": toy() | {"command": command}})
    assert [attempt["resumed_from"] for attempt in project.run()["stages"]["train"]["attempts"]] == [
        None,
        10,
        5,
    ]


@pytest.mark.slow
def test_a_branch_finishes_while_its_parent_trains_and_prunes(project):
    train = toy(f"--pace 0.03 --every 10 --until {project.gate}", checkpoints={"keep": 2})
    project.start({"train": train, "early": reader("train@50"), "never": reader("train@55")})
    project.wait(lambda: project.stage("early")["state"] == "done", "the branch")
    project.wait(lambda: max(steps := saved_steps(project)) > 60 and 60 not in steps, "step 60 to be pruned")
    assert project.stage()["state"] == "running"
    assert project.result("early") == {"step": 50, "value": expected(50)}
    assert "has passed step 55" in project.stage("never")["reason"]
    project.cli("stop", "train")
    pinned = saved_steps(project)[-2]
    project.cli("artifacts", "pin", f"train@{pinned}")
    assert project.json("artifacts", "prune", "--keep", "1", "--dry-run")["pruned"] == []
    assert {10, 50, pinned} < set(saved_steps(project))
    project.cli("artifacts", "pin", f"train@{pinned}", "--remove")
    assert project.json("artifacts", "prune", "--keep", "1")["pruned"] == [f"train@{pinned}"]
    assert pinned not in saved_steps(project)


@pytest.mark.slow
def test_branches_outlive_the_trainers_clean_up_and_show_their_lineage(project):
    project.write({"train": toy(), "tune": reader("train@10")})
    project.run()
    assert saved_steps(project) == [5, 10, 15, 20]
    project.cli("branch", "step-15", "--like", "tune", "--name", "late", "--set", "env.LR=1e-5")
    for file in project.dir.glob("stages/train/checkpoints/*/state.json"):
        file.unlink()
    project.cli("branch", "train@10", "--like", "tune", "--name", "again")
    assert project.until_settled()["state"] == "done"
    assert [project.result(name)["step"] for name in ("late", "again")] == [15, 10]
    made, parent = project.json("artifacts", "lineage", "late")["lineage"]
    assert (made["stage"], made["parents"][0]["key"], parent["name"]) == ("late", parent["key"], "step-15")
    assert (parent["hosts"], parent["command"]) == (["node1"], "python toy.py ")
    assert "train@15" in project.cli("artifacts", "lineage", "late.result").stdout
    assert "tune.result" in project.cli("branch", "result", "--like", "tune", "--name", "x", code=2).stderr
    assert (
        "dcp-checkpoint"
        in project.cli("branch", "train.result", "--like", "tune", "--name", "x", code=2).stderr
    )
    assert "differs" in project.cli("branch", "train@10", "--like", "tune", "--name", "late", code=2).stderr
    assert project.run()["state"] == "done"


@pytest.mark.slow
def test_every_nth_checkpoint_is_scored_and_a_regression_is_shown(project):
    score = 'echo "{\\"accuracy\\": $((100 - ${CAMPAIGN_INPUT_MODEL##*-}))}" > "$CAMPAIGN_OUTPUT_RESULT"'
    project.write(
        {"train": toy(checkpoints={"keep": 1}), "score": reader("train@every:10") | {"command": score}}
    )
    status = project.run()
    assert [project.result(f"score@{step}") for step in (10, 20)] == [{"accuracy": 90}, {"accuracy": 80}]
    assert (status["stages"]["score"]["state"], len(status["stages"])) == ("done", 4)
    assert status["warnings"] == ["score: accuracy has regressed from 90 at step 10 to 80 at step 20."]


@pytest.mark.slow
def test_an_input_from_another_campaign_is_pinned_there_checked_and_traced(project):
    project.write({"train": toy()})
    result = Path(project.run()["stages"]["train"]["outputs"]["result"])
    stages = {"tune": reader(str(project.dir / "stages/train/checkpoints/step-10"))}
    (project.root / "other.yaml").write_text(json.dumps({"name": "other", "source": [], "stages": stages}))
    other = project.json("run", project.root / "other.yaml")["dir"]
    lineage = project.json("artifacts", "lineage", "tune", "--dir", other)["lineage"]
    assert [(made["campaign"], made["name"]) for made in lineage] == [
        ("other", "result"),
        ("demo", "step-10"),
    ]
    assert project.json("artifacts", "prune", "--keep", "1")["pruned"] == ["train@15"]
    flip_a_bit(result)
    project.write({"train": toy(), "next": toy(inputs={"x": "train"})})
    assert "has changed since it was committed" in project.run("--update", code=1)["stages"]["next"]["reason"]


@pytest.mark.parametrize("pace", [0, 0.05])
def test_a_run_that_turns_nan_and_exits_0_is_rolled_back(project, pace):
    project.write(
        {"train": toy(f"--steps 40 --pace {pace} --fault nan:23", checkpoints={"keep": 2} if pace else {})}
    )
    first, second = project.run()["stages"]["train"]["attempts"]
    assert (first["scope"], first["action"], second["resumed_from"]) == ("dynamics", "rollback", 20)
    assert project.result()["value"] == expected(40)
    assert (project.dir / "stages/train/set-aside/step-25").is_dir()
    assert len({row["run_id"] for row in project.trace("start")}) == 2
    assert project.json("artifacts", "lineage", "train")["lineage"][0]["rollbacks"][0]["to_step"] == 22


def test_repeated_rollbacks_at_one_place_stop_the_stage(project):
    project.write({"train": toy("--steps 40 --fault nan:23:attempt=any")})
    stage = project.run(code=1)["stages"]["train"]
    assert [attempt["action"] for attempt in stage["attempts"]] == ["rollback"] * 3 + ["stop"]
    assert "diverged 4 times" in stage["reason"]
    assert saved_steps(project) == [5, 10, 15, 20]


@pytest.mark.slow
def test_a_rollback_by_hand_flags_what_branched_from_the_checkpoints_it_sets_aside(project):
    project.start({"train": toy(f"--pace 0.05 --until {project.gate}"), "tune": reader("train@15")})
    project.wait(lambda: project.stage("tune")["state"] == "done", "the branch")
    assert 15 in project.json("rollback", "train", "--to", "12")["set_aside"]
    assert project.until_saved(attempt=2).resumed_from == 10
    assert project.stage("tune")["suspect"] == "train@15"
    project.cli("stop")
    assert "no checkpoint at or before step 3" in project.cli("rollback", "train", "--to", "3", code=2).stderr
    project.cli("rollback", "train", "--to", "5")
    assert (saved_steps(project), project.live_jobs()) == ([5], [])
    project.gate.touch()
    project.run()
    assert (project.trace("start")[-1]["step"], project.result()["value"]) == (5, expected(20))


def test_a_checkpoint_that_fails_the_users_check_is_not_resumed(project):
    check = 'case "$CAMPAIGN_CHECKPOINT" in *-10) echo perplexity is off; exit 1;; esac'
    project.write({"train": toy("--fault kill:13", guard={"check": check})})
    assert project.run()["stages"]["train"]["attempts"][1]["resumed_from"] == 5
    assert "perplexity is off" in project.cli("logs", "train").stdout
