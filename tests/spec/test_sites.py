"""Sites, their queues, and what a stage asks of them."""

import subprocess
import sys
from pathlib import Path

import pytest

from campaign.base.errors import BadInput
from campaign.spec.requests import job_request, may_chain, warnings
from campaign.spec.site import Site
from campaign.spec.sites import builtin_sites, resolve_site


def on(site, keys="", settings=""):
    return f"site: {{name: {site}, account: P, {settings}}}\nstages: {{a: {{command: x, {keys}}}}}"


def request(plan):
    return job_request(plan.stages["a"], name="j", command=["go"], log=Path("/l"), workdir=Path("/w"))


@pytest.mark.parametrize("name", builtin_sites())
def test_a_built_in_site_takes_a_small_job_and_round_trips(load, name):
    site = load(on(name)).stages["a"].site
    assert site.name == name
    assert Site.model_validate_json(site.model_dump_json()) == site


def test_launchers(tmp_path):
    assert resolve_site("local", tmp_path) == Site()
    names = ("pbs", "Aurora", "sunspot", "polaris", "slurm", "frontier", "perlmutter")
    assert [resolve_site(n, tmp_path).launcher for n in names] == ["mpiexec", *["pals"] * 3, *["srun"] * 3]


def test_an_aurora_request(load):
    plan = load(on("aurora", "nodes: 512, spares: 2%, walltime: 12h, env: {MINE: 1}"))
    asked = request(plan)
    assert (asked.nodes, asked.queue, asked.account, asked.max_nodes) == (523, "prod", "P", 10624)
    assert asked.directives == ("-l filesystems=home:flare", "-l place=scatter")
    assert asked.setup == ("module load frameworks",)
    assert asked.env["CCL_OP_SYNC"] == "1"
    assert "MINE" not in asked.env
    assert (plan.stages["a"].ranks_per_node, warnings(plan)) == (12, [])


@pytest.mark.parametrize(
    ("site", "keys", "queue"),
    [
        ("aurora", "nodes: 2", "capacity"),
        ("aurora", "nodes: 32", "debug-scaling"),
        ("aurora", "nodes: 250, spares: 6, walltime: 12h", "prod"),
        ("aurora", "nodes: 1025, walltime: 18h", "prod"),
        ("aurora", "nodes: 100, walltime: 9h, queue: R1234", "R1234"),
        ("sunspot", "nodes: 32", "workq"),
        ("polaris", "nodes: 32, walltime: 6h", "prod"),
        ("polaris", "nodes: 8, walltime: 6h", "preemptable"),
        ("frontier", "nodes: 64, walltime: 3h", "extended"),
        ("slurm", "queue: anything", "anything"),
        ("slurm", "", None),
    ],
)
def test_the_queue_that_fits(load, site, keys, queue):
    assert request(load(on(site, keys))).queue == queue


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("nodes: 32, walltime: 6h", "no queue on aurora takes 32 nodes for 6h"),
        ("nodes: 1024, walltime: 13h", "no queue"),
        ("walltime: 1m", "no queue"),
        (
            "nodes: 2, spares: 1, queue: debug",
            "(2 + 1 spare) for 1h; set `queue` to capacity or debug-scaling",
        ),
        ("queue: prd", "did you mean prod?"),
    ],
)
def test_a_request_that_does_not_fit_gets_the_limits(refusal, keys, cause):
    message = refusal(on("aurora", keys))
    assert cause in message
    assert "debug-scaling: 2-256 nodes, from 5m up to 1h" in message


def test_an_account_is_required(load, refusal):
    text = "site: frontier\nstages: {a: {command: x}}"
    assert "needs an account" in refusal(text)
    assert "-A P" in request(load(text, "site.directives=-A P")).directives


def test_a_qos_is_not_a_partition(load):
    asked = request(load(on("perlmutter")))
    assert (asked.queue, asked.directives[-1]) == (None, "--qos=regular")


@pytest.mark.parametrize(
    "text",
    [
        on("perlmutter", "queue: debug"),
        on("frontier", settings="queue: debug"),
        on("frontier", "queue: batch", "directives: -q debug"),
        on("slurm", settings="chaining: false"),
    ],
)
def test_forbidden_chaining(load, text):
    plan = load(text)
    assert not may_chain(plan.stages["a"])
    assert "chaining is forbidden" in warnings(plan)[0]


def test_warnings(load):
    plan = load(on("aurora", "nodes: 32, inputs: {x: /flare/none}"))
    room, path = warnings(plan)
    assert may_chain(plan.stages["a"])
    assert room.startswith("a: 32 nodes fit only debug-scaling")
    assert "no room for a successor" in room
    assert "/flare/none" in path


def test_only_a_job_that_can_use_it_survives_a_node(load):
    texts = [on("pbs", keys) for keys in ("", "spares: 1", "nodes: 2, min_nodes: 1")]
    texts.append(on("pbs", "spares: 1", "survive_node_loss: no"))
    assert [request(load(text)).survive_node_loss for text in texts] == [False, True, True, False]


def test_overrides_keep_what_the_site_requires(load):
    settings = "directives: '#PBS -l filesystems=eagle', env: {A: 1}, queues: {debug: {max_nodes: 4}}"
    asked = request(load(on("polaris", "nodes: 4", settings)))
    assert asked.directives == ("-l place=scatter", "-l filesystems=eagle")
    assert (asked.queue, asked.select, asked.env["TMPDIR"]) == ("debug", "system=polaris", "/tmp")
    assert asked.setup[:2] == ("module use /soft/modulefiles", "module load conda")


def test_site_files_extend_one_another(tmp_path):
    (tmp_path / "sites").mkdir()
    (tmp_path / "sites/base.yaml").write_text("extends: aurora\npython: env/python\nnode_mtbf: 1d")
    (tmp_path / "sites/lab.yaml").write_text("extends: base.yaml\nqueues: {debug: null}")
    site = resolve_site({"name": "sites/lab.yaml", "account": "X"}, tmp_path)
    assert (site.name, site.launcher, site.account, site.node_mtbf) == ("lab", "pals", "X", 86400)
    assert (site.python, "debug" in site.queues) == (str(tmp_path / "sites/env/python"), False)
    assert resolve_site({"name": "campus", "scheduler": "slurm"}, tmp_path).launcher == "srun"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scheduler: pbs\nmoduls: [a]", r"s.yaml:2: moduls: unknown key; did you mean modules\?"),
        ("scheduler: lsf", "not one of local, slurm, pbs"),
        ("extends: s.yaml", "cycle"),
        ("name: campus", "needs `scheduler:` or `extends:`"),
        ("scheduler: pbs\nlauncher: srun", "srun needs"),
        ("scheduler: pbs\ndirectives: [place=scatter]", "expected an option"),
        ("scheduler: pbs\ndefaults: {command: x}", "belongs in the campaign file"),
    ],
)
def test_site_file_refusals(tmp_path, text, cause):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(BadInput, match=cause):
        resolve_site("s.yaml", tmp_path)


def test_what_jobs_import_is_light():
    code = "import sys, campaign.spec.changes; print({'networkx', 'ruamel.yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
