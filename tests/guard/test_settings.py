import pytest

from campaign.base.errors import BadInput
from campaign.spec.load import load_plan
from campaign.spec.stage import GuardSettings


@pytest.fixture
def guard(tmp_path):
    def guard(keys, *overrides, defaults="{}"):
        file = tmp_path / "c.yaml"
        file.write_text(f"defaults: {defaults}\nstages:\n  a: {{{keys}}}\n")
        return load_plan(file, None, overrides).stages["a"].guard

    return guard


def test_the_guard_is_on_until_it_is_turned_off(guard):
    assert guard("command: x") == guard("command: x, guard: on") == GuardSettings()
    for off in ("off", "false", "{enabled: no}"):
        assert not guard(f"command: x, guard: {off}").enabled
    assert not guard("command: x", "a.guard=off").enabled


def test_settings_merge_over_defaults(guard):
    found = guard("command: x, guard: {rise: 25%, check: [sh, ok.sh]}", defaults="{guard: {patience: 50}}")
    assert found == GuardSettings(patience=50, rise=0.25, check=("sh", "ok.sh"))


def test_grpo_implies_a_policy_loss(guard):
    stage = "recipe: grpo, inputs: {model: hf://org/model, data: .}"
    assert guard(stage).kind == "policy"
    assert guard(stage, "a.guard.kind=loss").kind == "loss"


@pytest.mark.parametrize("setting", ["patience: 0", "rise: -1", "sigmas: .nan", "kind: reward"])
def test_a_bad_setting_is_named(guard, setting):
    with pytest.raises(BadInput, match=f"guard.{setting.split(':')[0]}"):
        guard(f"command: x, guard: {{{setting}}}")
