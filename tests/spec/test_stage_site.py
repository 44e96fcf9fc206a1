"""A stage with its own account, directives, modules or site."""

import pytest

from campaign.base.errors import BadInput
from campaign.spec.changes import alters_allocation
from campaign.spec.load import derive_stage, load_plan, resolve_stage
from campaign.spec.requests import warnings
from campaign.spec.sites import resolve_site, site_names

CPU = {"account": "m1", "directives": ["-C cpu"], "modules": ["python"]}


@pytest.fixture
def plan(tmp_path):
    def load(keys="", *overrides, top="site: {name: perlmutter, account: m1_g, env: {A: a, B: b}}"):
        file = tmp_path / "c.yaml"
        file.write_text(f"{top}\nstages:\n  prep: {{command: x, {keys}}}\n  train: {{command: y}}\n")
        return load_plan(file, None, overrides)

    return load


def asked(stage):
    site = stage.site
    return {"account": site.account, "directives": list(site.directives), "modules": list(site.modules)}


@pytest.mark.parametrize(
    "written",
    [
        ["account: m1, directives: [-C cpu], modules: [python]"],
        ["Project: m1, directives: '#SBATCH -C cpu', modules: python"],
        ["site: {account: m1, directives: [-C cpu], modules: [python]}"],
        ["site: {name: Perlmutter, account: m1, directives: [-C cpu]}, modules: [python]"],
        ["site: perlmutter-cpu, account: m1"],
        ["", "prep.account=m1", "prep.directives=[-C cpu]", "prep.site.modules=python"],
        ["", "prep.account=m1", "prep.site=perlmutter-cpu"],
        ["account: other, site: perlmutter-cpu", "prep.site.account=m1"],
    ],
    ids=str,
)
def test_a_stages_keys_replace_the_sites_for_that_stage_alone(plan, written):
    stages, plain = plan(*written).stages, plan().stages
    assert asked(stages["prep"]) == CPU
    assert stages["train"] == plain["train"]
    assert alters_allocation(plain["prep"], stages["prep"])


def test_ranks_devices_and_binding_are_replaced_and_variables_merge(plan):
    own = "ranks_per_node: 2, devices_per_node: 0, cpu_bind: null, launcher_args: [], env: {A: null, C: c}"
    stage = plan(f"site: {{{own}}}").stages["prep"]
    site = stage.site
    assert (stage.ranks_per_node, site.devices_per_node, site.cpu_bind, site.launcher_args) == (
        2,
        0,
        None,
        (),
    )
    assert [site.env.get(name) for name in "ABC"] == [None, "b", "c"]
    assert site.account == "m1_g"


@pytest.mark.parametrize("name", site_names())
def test_an_own_account_changes_nothing_else_of_any_site(tmp_path, name):
    site = resolve_site(name, tmp_path)
    stage = resolve_stage("a", {"command": "x", "account": "mine"}, site, {}, tmp_path)
    assert stage.site == site.model_copy(update={"account": "mine"})


def test_a_branch_keeps_its_stages_site_unless_told_otherwise(plan, tmp_path):
    prep = plan("site: perlmutter-cpu, account: m1").stages["prep"]
    assert derive_stage(prep, "b", [], {}, tmp_path, {}).site == prep.site
    assert asked(derive_stage(prep, "b", ["account=m2"], {}, tmp_path, {})) == CPU | {"account": "m2"}


def test_the_site_needs_no_account_when_each_stage_has_one(plan):
    stages = plan("account: m1", "defaults.account=m2", top="site: perlmutter").stages
    assert [stage.site.account for stage in stages.values()] == ["m1", "m2"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("site: perlmutter-cpu", "--set prep.account=PROJECT"),
        ("site: perlmuter-cpu", "did you mean perlmutter-cpu"),
        ("site: local", "all need the campaign's scheduler, slurm"),
        ("directives: [cpu]", r"prep.directives\[0\]: expected an option"),
        ("cpu_bind: none", "write site: {cpu_bind: ...}"),
        ("site: {devices_per_node: many}", "devices_per_node"),
    ],
)
def test_a_mistake_is_named_once(plan, keys, message):
    with pytest.raises(BadInput, match=message) as refusal:
        plan(keys)
    assert str(refusal.value).count("c.yaml:") == 1


def test_cpu_nodes_that_would_fail_the_device_check_get_a_warning(plan):
    assert any("devices_per_node: 0" in line for line in warnings(plan("directives: [-C cpu]")))
    assert warnings(plan("site: perlmutter-cpu, account: m1")) == []
