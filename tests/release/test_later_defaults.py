"""A stage that the release froze has no adapter until it is updated, and that alone changes nothing."""

import pytest

from campaign.base.errors import BadInput
from campaign.plan.apply import declare, propose_plan
from campaign.plan.branch import branch
from campaign.spec.load import load_plan


@pytest.fixture
def state(project, released):
    released("stopped")
    return project.state()


def run(project, state, update=False, rerun=(), overrides=()):
    file = project.folder / "local.yaml"
    result = declare(state, propose_plan(load_plan(file, None, overrides), file, project.dir, rerun), update)
    state.refresh()
    return result


def adapters(state):
    return {version.stage.adapter for version in state.plans.stages.values() if version.origin == "file"}


def test_the_unchanged_file_writes_no_plan(project, state):
    before = state.plans.revision
    result = run(project, state)
    assert (result.changes, result.froze, state.plans.revision, adapters(state)) == (
        [],
        False,
        before,
        {"off"},
    )
    with pytest.raises(BadInput, match="train: walltime") as refusal:
        run(project, state, overrides=["train.walltime=2h"])
    assert "adapter" not in str(refusal.value)


def test_a_plan_that_is_written_for_another_reason_keeps_it_off(project, state):
    assert run(project, state, rerun=["tune"]).froze
    assert (run(project, state).changes, adapters(state)) == ([], {"off"})


def test_an_update_turns_it_on_and_reruns_nothing(project, state):
    before = {name: version.generation for name, version in state.plans.stages.items()}
    assert "train: adapter: off -> auto" in run(project, state, update=True).changes
    assert {name: version.generation for name, version in state.plans.stages.items()} == before
    assert not any(version.own_folder for version in state.plans.stages.values())
    assert (adapters(state), run(project, state).changes) == ({"auto"}, [])


def test_a_repeated_branch_is_there_already(project, state):
    assert not branch(state, "train@35", "tune", "side")
    run(project, state, update=True)
    assert not branch(state, "train@35", "tune", "side")


def test_a_new_branch_gets_an_adapter_only_if_it_needs_one(project, state):
    for _ in ("as frozen", "updated"):
        branch(state, "train@35", "tune", "same")
        branch(state, "train@35", "train", "unchanged-script")
        stages = state.plans.stages
        assert (stages["same"].stage.adapter, stages["unchanged-script"].stage.adapter) == ("off", "auto")
        run(project, state, update=True)
