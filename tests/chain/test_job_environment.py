"""Whole campaigns whose jobs must all get the same environment, on each scheduler."""

import contextlib
import json
import os
import subprocess

import pytest

from campaign.chain import submit
from campaign.chain.reconcile import reconcile
from campaign_providers.jobs import SetupHooks
from tests.support.campaigns import CAMPAIGN
from tests.support.cluster import slurm_cluster
from tests.support.modules import SYSTEMS, ModuleSite, python_environment
from tests.support.pbs import stand_in
from tests.support.plans import freeze

ODD = os.fsdecode(b'it\'s "$(odd)"\n\\\xff' * 8000)  # quoted, it is too long for one variable
SETUP = [
    "export LD_LIBRARY_PATH=/nccl/lib:$LD_LIBRARY_PATH ADDED=yes CHANGED=by-setup",
    "unset TOKEN; helper() { echo from set-up; }; export -f helper; unset -f greet",
]


@pytest.fixture
def scheduler(project, request):
    clusters = {"slurm": lambda: slurm_cluster(1), "pbs": lambda: stand_in(project.root)}
    with clusters.get(request.param, contextlib.nullcontext)() as cluster:
        project.use(cluster.env if cluster else {})
        yield request.param
        project.close()
    project.close = lambda: None


def dumping(project, **keys):
    """A stage that saves its environment outside the run directory, and logs any copy of the token."""
    leak = "env | grep -a 'SECRE[T]' | grep -av ^TOKEN="
    return {"command": f"env -0 >{project.root}/$CAMPAIGN_STAGE.env; {leak} || true", **keys}


def dumped(project, stage):
    entries = os.fsdecode((project.root / f"{stage}.env").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(
    "scheduler", ["local", "pbs", pytest.param("slurm", marks=pytest.mark.slurm)], indirect=True
)
def test_no_jobs_setup_reaches_the_next(project, scheduler, system):
    site = ModuleSite(project.root, system)
    framework, tools = site.add("fw/1.0", "setenv FW_HOME /fw"), site.add("tools/1.0")
    project.use(site.environment(python_environment(project.root / "mine")))
    project.use({"TOKEN": "SECRET", "CHANGED": ODD, "BASH_FUNC_greet%%": "() {  echo hello\n}"})
    own_site = {"modules": ["tools"], "setup": [], "env": {"FROM_SITE": None}}
    stages = {
        "first": dumping(project),
        "second": dumping(project, after="first"),
        "other": dumping(project, after="second", site=own_site),
    }
    project.start(
        stages, site={"name": scheduler, "modules": ["fw"], "setup": SETUP, "env": {"FROM_SITE": "x"}}
    )
    assert project.until_settled()["state"] == "done", project.notes()

    first, second, other = (dumped(project, name) for name in stages)
    for name in ("PATH", "LD_LIBRARY_PATH", "LOADEDMODULES", "MODULEPATH", "FW_HOME", "ADDED", "VIRTUAL_ENV"):
        assert second[name] == first[name], name
    assert first["PATH"].startswith(f"{project.root}/mine/bin:{framework}/bin:")
    assert other["PATH"].startswith(f"{project.root}/mine/bin:{tools}/bin:")
    assert [name for name, value in other.items() if str(framework) in value or "/nccl" in value] == []
    assert not other.keys() & {"FW_HOME", "ADDED", "FROM_SITE", "BASH_FUNC_helper%%"}
    if scheduler != "pbs":  # which passes nothing on
        assert (other["TOKEN"], other["CHANGED"]) == ("SECRET", ODD)
    if scheduler == "slurm":
        assert "echo hello" in other["BASH_FUNC_greet%%"]
    project.wait(lambda: not project.processes(), "the last writer to leave")
    stored = [path for path in project.dir.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in stored if b"SECRET" in path.read_bytes()] == []


@pytest.mark.slow
def test_a_version_that_has_gone_fails_the_stage_once_and_an_update_takes_the_new_one(project):
    site = ModuleSite(project.root, "lmod")
    site.add("fw/1.0")
    project.use(site.environment("module load fw"))
    site.remove("fw/1.0")
    site.add("fw/2.0")
    told = project.root / "told"
    stages = {"train": {"command": "fw"}}
    keys = {"name": "local", "modules": ["fw"], "setup": [f"export TOLD={told}"]}  # after the failing line
    state = freeze(project, stages, site=keys, notify={"command": "cat >>$TOLD"})
    pins = state.run.module_pins("train", 1)
    pins.parent.mkdir(parents=True, exist_ok=True)
    pins.write_text("fw fw/1.0\n")  # as an earlier job has left it
    project.run("--detach", code=None)  # the job may have failed by the time it reports
    assert project.until_settled()["stages"]["train"]["state"] == "failed"
    assert sum(slot.outcome != "withdrawn" for slot in project.state().slots("train")) == 1
    (message,) = map(json.loads, told.read_text().splitlines())
    assert (message["event"], "write fw/2.0 in place of fw" in message["reason"]) == ("failed", True)
    assert project.run("--update", "--set", "site.modules=[fw/2.0]")["state"] == "done"
    assert "\nfw/2.0\n" in project.cli("logs", "train").stdout


@pytest.mark.slow
def test_a_script_of_an_earlier_release_leaves_clean_jobs_and_a_pin(project, monkeypatch):
    site = ModuleSite(project.root, "tcl")
    site.add("fw/1.0")
    project.use(site.environment("export LD_LIBRARY_PATH=/mine"))
    keys = {"modules": ["fw"], "setup": ["export LD_LIBRARY_PATH=/nccl/lib:$LD_LIBRARY_PATH"]}
    stages = {"first": dumping(project, site=keys), "second": dumping(project, site=keys, after="first")}
    state = freeze(project, stages | {"other": dumping(project, after="first")})
    monkeypatch.setattr(submit, "setup_hooks", lambda *_: SetupHooks())
    reconcile(state)
    assert project.until_settled()["state"] == "done", project.notes()
    first, second, other = (dumped(project, name) for name in (*stages, "other"))
    assert (second["LD_LIBRARY_PATH"], other["LD_LIBRARY_PATH"]) == (first["LD_LIBRARY_PATH"], "/mine")
    assert "fw/1.0/bin" in second["PATH"]
    assert "fw/1.0/bin" not in other["PATH"]
    assert state.run.module_pins("first", 1).read_text() == "fw fw/1.0\n"


def test_a_setup_that_fails_once_does_not_end_the_chain(project):
    once = f"test -e {project.gate} || {{ touch {project.gate}; false; }}"
    project.start({"train": {"command": "true"}}, site={"name": "local", "setup": [once]})
    assert project.until_settled()["state"] == "done"


@pytest.mark.slurm
@pytest.mark.parametrize("scheduler", ["slurm"], indirect=True)
def test_a_repair_from_cron_gives_the_same_python_and_modules(project, scheduler):
    site = ModuleSite(project.root, "tcl")
    site.add("fw/1.0")
    cron = {name: os.environ[name] for name in ("SLURM_CONF", "PATH", "TRACE")}
    project.use(site.environment(f"module load fw; {python_environment(project.root / 'mine')}"))
    site.add("fw/2.0")
    stages = {"first": dumping(project), "second": dumping(project, after="first")}
    project.start(stages, site={"name": "slurm", "modules": ["fw"], "chaining": False})
    project.wait(lambda: project.stage("first")["state"] == "done", "the first stage")
    project.wait(lambda: not project.live_jobs(), "its job to end")
    subprocess.run([*CAMPAIGN, "run", "demo.yaml", "--repair"], env=cron, check=True)
    assert project.until_settled()["state"] == "done", project.notes()
    first, second = (dumped(project, name) for name in stages)
    assert second["LOADEDMODULES"] == "fw/1.0"
    assert second["PATH"].split(":")[:2] == first["PATH"].split(":")[:2]  # the profile adds to its end
    for name in ("LD_LIBRARY_PATH", "VIRTUAL_ENV"):
        assert second[name] == first[name], name


@pytest.mark.slow
@pytest.mark.parametrize("exported", [None, "5"])
def test_pbs_thread_count_gives_way_to_the_default_and_that_to_the_users(project, monkeypatch, exported):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.use({"OMP_NUM_THREADS": exported} if exported else {})
    cases = {
        "shared": ({}, exported or "1"),
        "in_setup": ({"site": {"setup": ["export OMP_NUM_THREADS=$NCPUS"]}}, "208"),
    }
    if not exported:
        cases |= {
            "alone": ({"ranks_per_node": 1}, "208"),
            "in_stage": ({"env": {"OMP_NUM_THREADS": 4}}, "4"),
            "in_site": ({"site": {"env": {"OMP_NUM_THREADS": 208}}}, "208"),
            "in_select": ({"site": {"select": "ompthreads=208"}}, "208"),
        }
    stages = {name: dumping(project, launch="once", **keys) for name, (keys, _) in cases.items()}
    with stand_in(project.root, ncpus=208) as cluster:
        project.use(cluster.env)
        project.start(stages, site={"name": "pbs", "ranks_per_node": 12})
        assert project.until_settled()["state"] == "done", project.notes()
    found = {name: dumped(project, name)["OMP_NUM_THREADS"] for name in cases}
    assert found == {name: wanted for name, (_, wanted) in cases.items()}
