"""How a budget is written."""

import pytest

from campaign.base.errors import BadInput
from campaign.spec.load import derive_stage, load_plan, resolve_budget

STAGES = "stages:\n  train: {command: 'true'}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "demo.yaml").write_text(text)
    return load_plan(tmp_path / "demo.yaml", None, overrides)


@pytest.mark.parametrize(
    ("written", "node_hours"),
    [
        ("{node_hours: 250000}", 250000),
        ("{Node-Hours: 250_000}", 250000),
        ("2.5e5", 250000),
        ("'0.5'", 0.5),
        ("off", None),
        ("{node_hours: null}", None),
    ],
)
def test_the_campaigns_budget_is_not_a_stages(tmp_path, written, node_hours):
    plan = load(tmp_path, f"budget: {written}\n{STAGES}")
    assert (plan.budget.node_hours, plan.stages["train"].budget.node_hours) == (node_hours, None)


@pytest.mark.parametrize(
    "written",
    ["0", "-5", ".inf", ".nan", "250,000", "{node_hours: 250,000}", "12h", "{gpu_hours: 5}", "[5]", "true"],
)
def test_what_is_no_amount_is_refused(tmp_path, written):
    with pytest.raises(BadInput, match=r"demo\.yaml:1: budget"):
        load(tmp_path, f"budget: {written}\n{STAGES}")


def test_set_python_and_a_branch_take_budgets(tmp_path):
    plan = load(tmp_path, STAGES, "budget.node_hours=7", "train.budget.node_hours=2")
    assert (plan.budget.node_hours, plan.stages["train"].budget.node_hours) == (7, 2)
    assert derive_stage(plan.stages["train"], "again", (), plan.stages, tmp_path, {}).budget.node_hours == 2
    assert resolve_budget({"node_hours": 7}) == resolve_budget(7) == plan.budget
    with pytest.raises(BadInput, match="node_hours"):
        resolve_budget({"node_hours": -1})


def test_a_stage_may_still_be_called_budget(tmp_path):
    plan = load(tmp_path, "stages:\n  budget: {command: 'true'}\n", "budget.nodes=3", "budget.node_hours=7")
    assert (plan.stages["budget"].nodes, plan.budget.node_hours) == (3, 7)
