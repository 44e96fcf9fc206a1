"""Sweeps that run: the choice, and what people do to a sweep meanwhile. Most end here without a job."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from campaign.artifacts.manifest import seal_outputs
from campaign.artifacts.types import TYPES
from campaign.base.disk import make_folder, write_record
from campaign.base.errors import BadInput
from campaign.chain import choice
from campaign.chain.budget import current_caps
from campaign.chain.choice import settle_choices
from campaign.chain.environment import stage_environment
from campaign.chain.fanout import declare_runs_per_checkpoint
from campaign.cli.view import status_lines
from campaign.journal.catalog import resolve
from campaign.journal.commands import append_command
from campaign.journal.events import BudgetSpent, CheckpointCommitted, StageFailure
from campaign.journal.provenance import provenance
from campaign.plan.apply import PlanChanged
from campaign.plan.branch import branch
from campaign.report.scores import regressions
from campaign.report.status import describe
from tests.support.campaigns import CAMPAIGN
from tests.support.plans import freeze
from tests.support.sweeps import check_real_sweep, real_sweep


def sweep(values=(1, 2, 3), best="score.accuracy", **tune):
    return {
        "tune": {"command": "true", "matrix": {"env.X": list(values)}, "outputs": {"hf": "file"}, **tune},
        "score": {"command": "true", "inputs": {"model": "tune.hf"}, "outputs": {"scores": "metrics"}},
        "grpo": {"command": "true", "inputs": {"model": {"from": "tune.hf", "best": best}}},
    }


def finish(state, name, text=""):
    version, scratch = state.plans.stages[name], state.run.path / "scratch"
    outputs = {key: TYPES[out.type](state.run.path / key, name) for key, out in version.stage.outputs.items()}
    for artifact in outputs.values():
        artifact.path.write_text(text)
    seal_outputs(outputs, scratch, provenance(state, version, {"parents": [], "ancestors": {}}))
    make_folder(state.run.artifacts)
    scratch.rename(state.run.outputs(name, version.generation))
    state.refresh()


def score(state, values):
    for x, value in values.items():
        finish(state, f"tune@x-{x}")
        finish(state, f"score@x-{x}", json.dumps(value if isinstance(value, dict) else {"accuracy": value}))


def fail(state, name):
    state.record(state.plans.stages[name], StageFailure(reason="It diverged."))


def order(state, action, names):
    append_command(state.run.commands, action, names)
    state.refresh()


def winner(state, name="grpo"):
    return state.plans.stages[name].stage.inputs["model"].stage if settle_choices(state, name, None) else None


def shown(state):
    return "\n".join(line for line, _ in status_lines(describe(state, {}), 200))


def test_local_variants_do_not_spin_on_the_cores_that_they_share(project, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    state = freeze(project, sweep())
    assert stage_environment(state.run, state.plans.stages["tune@x-1"])["OMP_WAIT_POLICY"] == "PASSIVE"
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert "OMP_WAIT_POLICY" not in stage_environment(state.run, state.plans.stages["tune@x-1"])


@pytest.fixture
def chosen(project):
    state = freeze(project, sweep())
    score(state, {1: 0.1, 2: 0.9, 3: 0.5})
    assert winner(state) == "tune@x-2"
    return state


@pytest.mark.slow
def test_jobs_choose_with_the_driver_killed_and_a_variant_failed(project):
    project.write(real_sweep(project))
    driver = subprocess.Popen([*CAMPAIGN, "run", "demo.yaml"], stdout=subprocess.PIPE, text=True)
    next(line for line in driver.stdout if line.startswith("Queued"))
    driver.kill()
    driver.communicate()
    project.gate.touch()
    check_real_sweep(project)


@pytest.mark.slow
def test_the_successor_chooses_if_the_last_job_is_killed_and_a_stop_can_release_the_choice(project):
    wait = f"until test -e {project.gate}; do sleep 0.1; done"
    state = freeze(project, sweep((1, 2)) | {"score": sweep()["score"] | {"command": wait}})
    score(state, {1: 0.1})
    finish(state, "tune@x-2")
    project.run("--detach")
    project.wait(lambda: project.stage("score@x-2")["attempts"], "the last scoring to start")
    last = project.supervisor()
    last.suspend()
    finish(state, "score@x-2", '{"accuracy": 0.2}')  # as if it were killed right after its commit
    last.kill()
    stages = project.until_settled()["stages"]
    made = stages["grpo"]["choices"]["model"]
    assert (stages["grpo"]["state"], made["winner"]) == ("done", "tune@x-2")
    assert made["job"] == stages["score@x-2"]["jobs"][1]["id"]

    freeze(project, sweep((1, 2, 3)) | {"score": sweep()["score"] | {"command": wait}}, True, ["grpo"])
    project.cli("stop", "tune@x-3")  # with no job left that could choose
    status = project.until_settled()
    assert (status["state"], project.state().plans.stages["grpo"].generation) == ("done", 2)


@pytest.mark.parametrize(
    ("best", "values", "expected"),
    [
        ("score.accuracy", {1: 0.1, 2: 0.9, 3: 0.9}, 2),
        ("score.accuracy", {1: float("nan"), 2: -5, 3: float("inf")}, 2),
        ("score.accuracy", {1: {"other": 9}, 2: True, 3: 0}, 3),
        ("lowest score.accuracy", {1: 0.1, 2: 0, 3: None}, 2),
        ("score.val.loss", {x: {"val": {"loss": -x}} for x in (1, 2, 3)}, 3),
        ("score.scores.accuracy", {1: 3, 2: 2, 3: 1}, 1),
        ("score.accuracy", {1: 0.5, 2: "0.81", 3: "N/A"}, 2),
        ("score.accuracy", {1: [0.5], 2: [0.7], 3: [0.1, 0.9]}, 2),
        ("score.test.acc", {x: {"test": [{"acc": x}]} for x in (1, 2, 3)}, 3),
        ("score.bits_per_byte", {x: {"bits_per_byte": x} for x in (1, 2, 3)}, 1),
    ],
)
def test_the_best_number_wins(project, best, values, expected):
    state = freeze(project, sweep(best=best))
    score(state, values)
    assert winner(state) == f"tune@x-{expected}"


@pytest.mark.parametrize("third", [None, "N/A", {"other": 1}, {"accuracy": {"easy": 1}}])
def test_a_logged_namesake_is_not_compared_with_the_scores(project, monkeypatch, third):
    monkeypatch.setattr(choice, "last_kept_values", lambda *_: {"accuracy": 1.0})
    state = freeze(project, sweep())
    score(state, {1: 0.1, 2: 0.2, 3: third})
    assert winner(state) == "tune@x-2"


def test_a_metric_that_two_outputs_have_needs_the_name_of_one(project):
    def stages(best):
        found = sweep(best=best)
        found["score"]["outputs"] = {"dev": "metrics", "test": "metrics"}
        return found

    state = freeze(project, stages("score.accuracy"))
    score(state, {1: 0.1, 2: 0.9, 3: 0.5})
    assert winner(state) is None
    assert "write score.dev.accuracy or score.test.accuracy" in state.status("grpo").reason
    assert winner(freeze(project, stages("score.dev.accuracy"), update=True)) == "tune@x-2"


def test_of_many_that_choose_at_once_one_does(project):
    score(freeze(project, sweep()), {1: 0.1, 2: 0.9, 3: 0.5})
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(winner, [project.state() for _ in range(8)])) == {"tune@x-2"}
    assert project.state().plans.revision == 2


def test_no_value_or_an_unreadable_one_fails_the_stage_and_tells(project):
    state = freeze(project, sweep(best="score.acuracy"))
    score(state, {1: 0.1, 2: 0.9, 3: 0.5})
    assert winner(state) is None
    assert "no number acuracy, only accuracy" in describe(state, {})["attention"][0]["reason"]
    state = freeze(project, sweep(), update=True)
    (state.run.outputs("score@x-2", 1) / "scores").unlink()
    assert winner(state) is None
    assert "score@x-2 cannot be read" in state.status("grpo").reason
    (state.run.outputs("score@x-2", 1) / "outputs.json").unlink()
    (state.run.outputs("score@x-2", 1) / "scores.manifest.json").unlink()
    assert winner(freeze(project, sweep())) is None


def test_with_every_variant_failed_the_campaign_fails_and_run_tries_again(project):
    state = freeze(project, sweep((1, 2)))
    for x in (1, 2):
        fail(state, f"tune@x-{x}")
    status = describe(state, {})
    assert (winner(state), status["state"], len(status["attention"])) == (None, "failed", 2)
    assert freeze(project, sweep((1, 2))).status("tune@x-1").state == "ready"


def test_a_stop_of_the_sweep_or_a_spent_budget_pauses_and_a_stop_by_name_does_not(project):
    state = freeze(project, sweep((1, 2), budget={"node_hours": 5}))
    (cap,) = current_caps(state.plans)
    assert [name for name in state.plans.stages if cap.covers(name)] == ["tune@x-1", "tune@x-2", "tune"]
    score(state, {1: 0.1})
    for names in (None, ["tune"], ["score"], ["tune", "tune@x-2"]):
        order(state, "stop", names)
        order(state, "continue", ["grpo"])
        assert winner(state) is None
        order(state, "continue", None)
    state.record(state.plans.stages["tune@x-2"], BudgetSpent(reason="It is spent.", revision=1))
    assert winner(state) is None
    assert [each["stage"] for each in describe(state, {})["attention"]] == ["tune@x-2"]
    order(state, "stop", ["tune@x-2"])
    assert winner(state) == "tune@x-1"


def test_a_variant_that_is_retried_or_added_later_leaves_the_choice_until_a_rerun(project):
    state = freeze(project, sweep((1, 2)))
    score(state, {1: 0.1})
    fail(state, "tune@x-2")
    assert winner(state) == "tune@x-1"
    finish(state, "grpo")
    assert (describe(state, {})["state"], describe(state, {})["attention"]) == ("done", [])
    with pytest.raises(PlanChanged, match="grpo keeps its model from tune@x-1"):
        freeze(project, sweep((3, 2, 1)))
    state = freeze(project, sweep((3, 2, 1)), update=True)
    score(state, {2: 0.9, 3: 0.5})
    assert {version.generation for version in state.plans.stages.values()} == {1}
    assert "tune@x-3, tune@x-2 finished after grpo had chosen tune@x-1" in shown(state)
    assert winner(freeze(project, sweep((3, 2, 1)), rerun=["grpo"])) == "tune@x-2"


def test_a_failed_variant_that_another_stage_reads_still_needs_attention(project):
    state = freeze(project, sweep((1, 2)) | {"plot": {"command": "true", "inputs": {"m": "tune@x-2.hf"}}})
    score(state, {1: 0.1})
    fail(state, "tune@x-2")
    assert winner(state) == "tune@x-1"
    assert "tune@x-2" in [each["stage"] for each in describe(state, {})["attention"]]


@pytest.mark.parametrize(
    ("stages", "rerun", "chooses_again"),
    [
        (sweep(), [], False),
        (sweep(walltime="2h"), [], False),
        (sweep(best="highest score.accuracy"), [], False),
        (sweep((2, 3)), [], False),
        (sweep(), ["tune@x-1"], False),
        (sweep(), ["tune@x-2"], True),
        (sweep(), ["score@x-2"], True),
        (sweep((2, 3)), ["tune"], True),
        (sweep((1, 3)), [], True),
        (sweep(best="lowest score.accuracy"), [], True),
        (sweep(command="echo"), [], True),
    ],
)
def test_the_choice_holds_until_what_it_rests_on_changes(project, chosen, stages, rerun, chooses_again):
    plans = freeze(project, stages, update=True, rerun=rerun).plans
    grpo = plans.stages["grpo"]
    expected = (2, "tune") if chooses_again else (1, "tune@x-2")
    assert (grpo.generation, grpo.stage.inputs["model"].stage) == expected
    assert len(plans.stages) == 3 + 2 * len(stages["tune"]["matrix"]["env.X"])
    assert freeze(project, stages).plans.revision == plans.revision


def test_a_stage_that_becomes_a_sweep_or_stops_being_one_starts_again(project):
    plain = {"tune": sweep(matrix=None)["tune"]}
    finish(freeze(project, plain), "tune")
    assert freeze(project, sweep(), update=True).status("tune").state == "waiting"
    state = freeze(project, plain, update=True)
    assert (list(state.plans.stages), state.status("tune").state) == (["tune"], "ready")


def test_a_lost_choice_is_taken_from_the_checkpoints_and_not_made_again(project, chosen):
    grpo = chosen.plans.stages["grpo"]
    chosen.record(grpo, CheckpointCommitted(step=5, path="step-5"))
    make_folder(chosen.run.manifests("grpo", 1))
    manifest = {"files": {}, "provenance": provenance(chosen, grpo, {})}
    write_record(chosen.run.checkpoint_manifest("grpo", 1, 5), manifest)
    shutil.rmtree(chosen.run.plans.path(2))
    state = freeze(project, sweep((1, 2, 3, 4)), update=True)
    score(state, {4: 1.0})
    assert winner(state) == "tune@x-2"


def test_a_branch_takes_one_variant_and_keeps_a_choice(project, chosen):
    for artifact, like in (("tune.hf", "grpo"), ("tune@5", "grpo"), ("tune@x-1.hf", "tune")):
        with pytest.raises(BadInput, match="name one of its variants, tune@x-1"):
            branch(chosen, artifact, like, "b")
    branch(chosen, "tune@x-1.hf", "grpo", "b")
    branch(chosen, "score@x-1.scores", "grpo", "c", input_name="extra")
    branch(chosen, "tune@x-3.hf", "score@x-1", "d")
    assert [winner(chosen, name) for name in "bcd"] == ["tune@x-1", "tune@x-2", "tune@x-3"]
    assert chosen.plans.stages["d"].stage.variant == {}


def test_runs_per_checkpoint_of_each_variant_and_their_table(project):
    watch = {"command": "true", "inputs": {"model": "tune@every:1"}, "outputs": {"scores": "metrics"}}
    one = watch | {"inputs": {"model": "tune@x-1@every:1"}}
    state = freeze(project, {"tune": sweep((1, 2))["tune"], "watch": watch, "one": one})
    for step in range(1, 21):
        state.record(state.plans.stages["tune@x-1"], CheckpointCommitted(step=step, path=f"step-{step}"))
    declare_runs_per_checkpoint(state)
    finish(state, "one@3", '{"accuracy": 0.25}')
    order(state, "stop", ["watch@x-1"])
    assert [state.status(name).state for name in ("watch@x-1@20", "watch@x-2")] == ["stopped", "waiting"]
    text = shown(state)
    assert ["one@3", "done", "0.25"] in [line.split() for line in text.splitlines()]
    assert "20 runs: 20 stopped" in text
    assert "and 8 more" in text
    assert Path(describe(state, {})["stages"]["one@3"]["outputs"]["scores"]).is_file()


def test_a_score_that_falls_has_regressed_only_if_higher_is_better(project):
    watch = {"command": "true", "inputs": {"model": "tune@every:1"}, "outputs": {"scores": "metrics"}}
    state = freeze(project, {"tune": {"command": "true"}, "watch": watch})
    for step in (1, 2):
        state.record(state.plans.stages["tune"], CheckpointCommitted(step=step, path=f"step-{step}"))
        declare_runs_per_checkpoint(state)
        finish(state, f"watch@{step}", json.dumps(dict.fromkeys(("val_bpb", "eval_wer", "acc"), 1 / step)))
    assert regressions(state) == ["watch: acc has regressed from 1 at step 1 to 0.5 at step 2."]


def test_the_advice_to_choose_again_names_the_whole_sweep_that_has_chosen(project):
    def stages(values):
        return sweep(values) | {"grpo": sweep()["grpo"] | {"matrix": {"env.Y": [1, 2]}}}

    state = freeze(project, stages((1,)))
    score(state, {1: 0.1})
    assert winner(state, "grpo@y-1") == winner(state, "grpo@y-2") == "tune@x-1"
    with pytest.raises(PlanChanged, match="grpo@y-1 keeps its model from tune@x-1; --rerun grpo chooses"):
        freeze(project, stages((1, 2)))
    score(freeze(project, stages((1, 2)), update=True), {2: 0.9})
    assert winner(freeze(project, stages((1, 2)), rerun=["grpo"]), "grpo@y-1") == "tune@x-2"


def test_a_misnamed_artifact_of_a_sweep_is_answered_with_those_of_its_variants(project):
    state = freeze(project, sweep((1, 2)))
    score(state, {1: 0.1, 2: 0.2})
    with pytest.raises(BadInput, match=r"it has tune@x-1.hf, tune@x-2.hf$"):
        resolve(state, "tune.hf")


def test_a_variant_that_is_added_later_reads_the_hub_revision_of_the_others(project, monkeypatch):
    for revision, values in (("old", (1, 2)), ("new", (1, 2, 3))):
        monkeypatch.setattr("campaign.plan.hub_inputs._download", lambda _, at=revision: Path("/", at))
        state = freeze(project, sweep(values, inputs={"base": "hf://org/model"}), update=True)
    assert state.plans.stages["tune@x-3"].downloads == {"base": "/old"}
