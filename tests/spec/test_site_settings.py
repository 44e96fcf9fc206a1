"""The DOE sites' binding, networks and oneCCL settings, also for stages that an earlier release froze."""

import json
import socket
from pathlib import Path

import pytest

from campaign.chain import network
from campaign.chain.environment import stage_environment
from campaign.doctor.stage import DoctorOptions, doctor_plan
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import SubmitterEnvironment, read_version, stored_form
from campaign.plan.later_defaults import as_frozen, branch_predates, still_predates
from campaign.spec.binding import binding_misfit
from campaign.spec.build import site_heartbeat_limit
from campaign.spec.changes import describe_changes
from campaign.spec.earlier_sites import earlier_site_warning, is_doe_site
from campaign.spec.oneccl import oneccl_variables
from campaign.spec.requests import warnings
from campaign.supervisor.node_preparer import why_cold
from tests.spec.test_sites import on, request

DOE = ("aurora", "sunspot", "polaris", "perlmutter", "frontier")
MODULE = {"CCL_PROCESS_LAUNCHER": "pmix"}  # what `module load frameworks` exports
NAMES = ("CCL_PROCESS_LAUNCHER", "CCL_ATL_TRANSPORT", "CCL_KVS_MODE")
BLOCK = "export CCL_PROCESS_LAUNCHER=pmix CCL_ATL_TRANSPORT=mpi CCL_KVS_MODE=mpi"
# The stage `on(SITE)` of each, as the release 1a6ef8a stored it.
RELEASED = json.loads((Path(__file__).parents[1] / "release/recorded/doe_sites.json").read_text())


def oneccl(stage, job_env=MODULE, earlier_site=False):
    """As the command sees them."""
    job_env = job_env | stage.site.env
    env = job_env | stage.env | oneccl_variables(stage, job_env, earlier_site)
    return " ".join(env.get(name, "-") for name in NAMES)


@pytest.mark.parametrize(
    ("keys", "settings", "expected"),
    [
        ("", "", "pmix mpi pmi"),
        ("launch: nodes", "", "none ofi pmi"),
        ("launch: nodes, mpi: true", "", "none ofi pmi"),
        ("ranks_per_node: 1", "", "none ofi pmi"),
        ("launch: once, nodes: 2", "", "pmix mpi pmi"),
        ("launch: once, nodes: 2, mpi: false", "", "none ofi pmi"),
        ("launch: once, nodes: 2, mpi: true", "", "pmix mpi pmi"),
        ("mpi: false", "", "none ofi pmi"),
        ("env: {CCL_KVS_MODE: mpi}", "", "pmix mpi mpi"),
        ("", "env: {CCL_KVS_MODE: mpi}", "pmix mpi mpi"),
        ("launch: nodes", "env: {CCL_PROCESS_LAUNCHER: pmix}", "pmix ofi pmi"),
    ],
)
def test_oneccl_uses_mpi_only_where_mpiexec_starts_the_ranks(load, keys, settings, expected):
    assert oneccl(load(on("aurora", keys, settings)).stages["a"]) == expected


def test_only_a_recipe_is_trusted_to_start_mpi(load):
    recipe = load(on("sunspot")).stages["a"].model_copy(update={"function": "campaign_recipes.sft:sft"})
    assert oneccl(recipe) == "pmix mpi mpi"
    assert oneccl(recipe, {"CCL_ATL_TRANSPORT": "ofi"}) == "pmix ofi pmi"
    assert oneccl(load(on("polaris")).stages["a"], {}) == "- - -"


def test_ranks_without_mpi_can_be_forked_on_aurora(load):
    stage = load(on("aurora", "mpi: false")).stages["a"]
    env = MODULE | stage.site.env | oneccl_variables(stage, MODULE)
    assert why_cold(stage, ("python", "train.py"), env, "linux") is None


@pytest.mark.parametrize(
    ("site", "keys", "settings", "warning"),
    [
        ("aurora", "launch: nodes, env: {CCL_ATL_TRANSPORT: mpi}", "", "torchrun starts cannot"),
        ("aurora", "launch: nodes", "setup: [export CCL_ATL_TRANSPORT=mpi]", "torchrun starts cannot"),
        ("aurora", "launch: once, nodes: 2", "", "set `mpi: true`"),
        ("aurora", "nodes: 1024", "", "set `pack: true`"),
        ("aurora", "nodes: 1024, pack: true", "", None),
        ("aurora", "ranks_per_node: 6", "", "is for 12 ranks a node and not 6"),
        ("aurora", "", "ranks_per_node: 24", "is for 12 ranks a node and not 24"),
        ("aurora", "ranks_per_node: 2", "cpu_bind: 'verbose,list:1-8:53-60'", None),
        ("aurora", "launch: nodes, ranks_per_node: 6", "", None),
        ("polaris", "ranks_per_node: 1", "", "is for 4 ranks"),
        ("perlmutter", "ranks_per_node: 8", "", "is for 4 ranks"),
        ("perlmutter", "ranks_per_node: 8", "launcher_args: [-c16]", None),
        ("frontier", "ranks_per_node: 4", "", "is for 8 ranks"),
        ("slurm", "ranks_per_node: 4", "cpu_bind: 'map_cpu:0,1'", None),
    ],
)
def test_check_warns(load, site, keys, settings, warning):
    said = warnings(load(on(site, keys, settings)))
    assert [warning in line for line in said] == ([True] if warning else [])


def test_frontiers_ranks_sit_beside_their_gpus_and_use_the_fast_network(load):
    plan = load(on("frontier"))
    masks = [int(mask, 16) for mask in plan.stages["a"].site.cpu_bind.partition(":")[2].split(",")]
    first_core_of_gpu = {4: 0, 5: 8, 2: 16, 3: 24, 6: 32, 7: 40, 0: 48, 1: 56}
    assert masks == [0b11111110 << first_core_of_gpu[gpu] for gpu in range(8)]
    setup = "\n".join(request(plan).setup)
    assert setup.index("rocm") < setup.index("rccl-net-plugin")
    assert "--network=disable_rdzv_get" in request(plan).directives


@pytest.mark.parametrize("name", DOE)
def test_a_doe_site_has_its_own_heartbeat_limit_and_a_binding_that_fits(load, name):
    stage = load(on(name, "watchdog: off")).stages["a"]
    assert stage.watchdog.node == site_heartbeat_limit(stage.site) == 60
    assert (binding_misfit(stage), earlier_site_warning(stage.site, ())) == (None, None)


@pytest.mark.parametrize(("interface", "seen"), [("hsn0", "hsn0"), ("eth0", "")])
def test_gloo_is_not_sent_to_an_interface_that_is_missing(load, monkeypatch, interface, seen):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, interface)])
    monkeypatch.setattr(network, "_lacks_slingshot", network._lacks_slingshot.__wrapped__)
    stage, own = (load(on("frontier", keys)).stages["a"] for keys in ("", "env: {GLOO_SOCKET_IFNAME: x}"))
    assert (stage.site.env | network.network_variables(stage))["GLOO_SOCKET_IFNAME"] == seen
    assert network.network_variables(own) == {}


@pytest.mark.parametrize("name", DOE)
def test_an_unchanged_file_still_matches_what_a_release_froze(load, name):
    old = read_version(RELEASED[name], 1)
    assert "--update" in earlier_site_warning(old.stage.site, old.predates)
    assert describe_changes(old.stage, load(on(name)).stages["a"])
    assert describe_changes(old.stage, as_frozen(load(on(name)).stages["a"], old)) == []
    edited = load(on(name, "watchdog: {node: 30s}", "env: {GLOO_SOCKET_IFNAME: eth0}")).stages["a"]
    assert len(describe_changes(old.stage, as_frozen(edited, old))) == 2


def test_a_stage_that_a_release_froze_on_aurora_does_not_abort():
    stage = read_version(RELEASED["aurora"], 1).stage
    assert stage.site.env["CCL_KVS_MODE"] == "mpi"
    for changes, expected in [
        ({}, "pmix mpi pmi"),
        ({"launch": "once"}, "pmix mpi pmi"),
        ({"launch": "nodes"}, "none ofi pmi"),
        ({"env": {"CCL_KVS_MODE": "mpi"}}, "pmix mpi mpi"),
        ({"site": stage.site.model_copy(update={"setup": (BLOCK,)})}, "pmix mpi mpi"),
        ({"site": stage.site.model_copy(update={"setup": ("export CCL_KVS_MODE=pmi",)})}, "pmix mpi pmi"),
    ]:
        assert oneccl(stage.model_copy(update=changes), earlier_site=True) == expected


@pytest.mark.parametrize("launch", ["once", "nodes", "ranks"])
@pytest.mark.parametrize("setup", [BLOCK, "source ccl.sh"])
def test_what_setup_exports_is_kept_whole(load, launch, setup):
    stage = load(on("aurora", f"launch: {launch}", f"setup: [{setup}]")).stages["a"]
    assert oneccl(stage, dict(zip(NAMES, ("pmix", "mpi", "mpi"), strict=True))) == "pmix mpi mpi"


@pytest.mark.parametrize(("line", "seen"), [("export", "pmix ofi pmi"), ("# export", "none ofi pmi")])
def test_setup_may_set_what_the_module_sets_too(load, line, seen):
    plan = load(on("aurora", "launch: nodes", f"setup: ['{line} CCL_PROCESS_LAUNCHER=pmix']"))
    assert oneccl(plan.stages["a"]) == seen


@pytest.mark.parametrize("job_env", [MODULE, {"CCL_ATL_TRANSPORT": "ofi"}])
@pytest.mark.parametrize(
    "keys",
    [
        "function: 'campaign_recipes.demo:write_data'",
        "function: 'campaign_recipes.demo:write_data', mpi: false",
        "command: x",
        "command: x, launch: nodes",
        "command: x, launch: once",
        "command: x, env: {CCL_KVS_MODE: mpi}",
    ],
)
def test_the_doctors_ranks_get_the_mode_of_the_files_stage(load, tmp_path, keys, job_env):
    outputs = "outputs: {pretrain: dataset, sft: dataset, grpo: dataset, test: dataset}"
    theirs = load(on("aurora", outputs).replace("command: x", keys)).stages["a"]
    doctor = doctor_plan(tmp_path, DoctorOptions(file=tmp_path / "c.yaml")).stage
    assert oneccl(doctor, job_env) == oneccl(theirs, job_env)


def test_without_a_file_the_doctors_ranks_get_a_recipes_mode(tmp_path):
    doctor = doctor_plan(tmp_path, DoctorOptions(site="aurora", overrides=["site.account=P"])).stage
    assert oneccl(doctor) == "pmix mpi mpi"


@pytest.mark.parametrize("name", DOE)
@pytest.mark.parametrize(
    ("default", "keys", "node"),
    [
        ({"node": "90s"}, "", 90),
        ({"node": "60s"}, "", 60),
        ({"node": "90s"}, "watchdog: {node: null}", 15),
        ({"idle": None}, "", 15),
        (None, "", 15),
    ],
)
def test_a_users_heartbeat_limit_does_not_hide_that_a_release_froze_the_site(load, name, default, keys, node):
    stored = json.loads(json.dumps(RELEASED[name]))
    stored["stage"]["site"]["defaults"]["watchdog"] = default
    stored["stage"].setdefault("watchdog", {})["node"] = node
    old = read_version(stored, 1)
    new = load(on(name, keys, f"defaults: {json.dumps({'watchdog': default})}")).stages["a"]
    assert describe_changes(old.stage, as_frozen(new, old)) == []
    assert "site" not in still_predates(new, old)


def test_a_site_stays_an_earlier_one_in_later_plans_and_in_branches(tmp_path):
    old = read_version(RELEASED["aurora"], 1)
    fields = {"submitter": SubmitterEnvironment(), "predates": still_predates(old.stage, old)}
    again = read_version(stored_form(old.model_copy(update=fields)), 2)
    assert stage_environment(RunDir(tmp_path), again)["CCL_KVS_MODE"] == "pmi"
    branch = old.stage.model_copy(update={"site": old.stage.site.model_copy(update={"account": "Q"})})
    assert "site" in branch_predates(branch, again)
    assert read_version(stored_form(again.model_copy(update={"predates": ()})), 3).predates == ()


@pytest.mark.parametrize("dropped", ["node_mtbf", "defaults"])
@pytest.mark.parametrize("base", ["polaris", "pbs"])
def test_a_site_file_that_extends_a_doe_site_counts_as_one(load, tmp_path, base, dropped):
    (tmp_path / "lab.yaml").write_text(f"extends: {base}\n{dropped}: null")
    assert is_doe_site(load(on("lab.yaml")).stages["a"].site) == (base in DOE)
