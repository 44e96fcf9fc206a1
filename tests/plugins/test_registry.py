"""Finding plugins, and what is said of one that is missing, broken or declared twice."""

import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from campaign.base.errors import BadInput
from campaign.plugins import JobRequest, Refused, Unanswered
from campaign.spec.load import resolve_stage
from campaign.spec.requests import job_request
from campaign.spec.schema import json_schema
from campaign.spec.sites import resolve_site
from campaign_providers import clients, registry
from campaign_providers.clients import SCHEDULERS, scheduler_client
from campaign_providers.launchers import LAUNCHERS
from campaign_providers.registry import PluginError

SCHEDULER = """
from campaign.plugins import SchedulerPlugin

class Faulty:
    def __init__(self, folder, account): pass
    def script(self, request): raise KeyError("no template")
    def submit(self, request): return 17
    def status(self, ids): return {} if ids == ["left-out"] else 1 / 0

PLUGIN = SchedulerPlugin(
    client=Faulty, launcher="mpich", submit_command="sh", job_variable="LSB_JOBID", directive_marker="#BSUB",
    directives=lambda given, filesystems: [*given, *(f"-R {name}" for name in filesystems)],
    reservation_pattern="rsv.*",
)
"""
RECIPE = """
import pydantic
from campaign.plugins import Recipe

class Arguments(pydantic.BaseModel): ...

PLUGIN = Recipe("theirs:run", Arguments, {})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a package as pip would, with one entry point."""
    modules = []

    def install(group, name, source, package="theirs"):
        metadata = tmp_path / f"{package}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[campaign.{group}]\n{name} = {package}:PLUGIN\n")
        (tmp_path / f"{package}.py").write_text(source)
        modules.append(package)
        monkeypatch.syspath_prepend(tmp_path)
        registry.entry_points.cache_clear()
        return metadata

    yield install
    registry.entry_points.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)


def stage(site="local", **keys):
    return resolve_stage("train", keys, resolve_site(site, Path()), {}, Path())


@pytest.mark.parametrize("plugins", [SCHEDULERS, LAUNCHERS], ids=lambda plugins: plugins.noun)
def test_the_built_in_ones_are_our_entry_points(plugins):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["name"] == registry.OWN_PACKAGE
    assert project["entry-points"][plugins.group] == plugins.builtin
    assert [name for name, _ in plugins.working()][-len(plugins.builtin) :] == list(plugins.builtin)


def test_a_stored_built_in_name_needs_no_package_metadata():
    program = """
import pathlib, sys
sys.modules["importlib.metadata"] = None
from campaign_providers.clients import scheduler_client
from campaign_providers.launchers import launcher
print([type(scheduler_client(name, pathlib.Path())).__name__ for name in ("local", "slurm", "pbs")])
print(launcher("srun").rank_variables)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "['LocalScheduler', 'SlurmScheduler', 'PbsScheduler']\n('SLURM_PROCID',)\n"


def test_metadata_that_is_older_than_the_code_changes_nothing(monkeypatch):
    stale = registry.PluginEntry("campaign.schedulers", "slurm", "moved.away:SLURM", registry.OWN_PACKAGE)
    monkeypatch.setattr(registry, "entry_points", lambda: (stale,))
    assert resolve_site("slurm", Path()).launcher == "srun"


def test_a_site_follows_what_its_scheduler_declares(install):
    install("schedulers", "lsf", SCHEDULER)
    keys = {"name": "LSF", "directives": ["#BSUB -x"], "filesystems": ["gpfs"], "queues": {"batch": {}}}
    train = stage(keys, command="true", queue="rsv7")
    assert (train.site.name, train.site.scheduler, train.site.launcher) == ("lsf", "lsf", "mpich")
    request = job_request(train, name="a", command=["true"], log=Path(), workdir=Path())
    assert (request.directives, request.queue) == (("-x", "-R gpfs"), "rsv7")


def test_a_site_file_keeps_its_name_from_a_plugin(install, tmp_path):
    install("schedulers", "lsf", SCHEDULER)
    (tmp_path / "lsf").write_text("scheduler: pbs")
    assert resolve_site("lsf", tmp_path).scheduler == "pbs"


def test_it_is_detected_before_the_built_in_ones_and_past_a_broken_one(install, monkeypatch, caplog):
    install("schedulers", "lsf", SCHEDULER)
    install("schedulers", "broken", "import nothing_of_the_kind", package="other")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert (clients.scheduler_of_this_machine(), clients.scheduler_of_this_job()) == ("lsf", "slurm")
    monkeypatch.setenv("LSB_JOBID", "2")
    assert clients.scheduler_of_this_job() == "lsf"
    assert "nothing_of_the_kind" in caplog.text


USES = {
    "schedulers": lambda name: resolve_site({"scheduler": name}, Path()),
    "launchers": lambda name: resolve_site({"name": "local", "launcher": name}, Path()),
    "recipes": lambda name: stage(recipe=name),
}


@pytest.mark.parametrize("group", USES)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import nothing_of_the_kind",
            "odd does not load from theirs:PLUGIN in the package theirs.*nothing_of",
        ),
        ("raise SystemExit(3)", "odd does not load.*SystemExit"),
        ("", "odd does not load.*no attribute 'PLUGIN'"),
        ("PLUGIN = 3", "odd is not a .*theirs:PLUGIN"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other(install, group, source, message):
    install(group, "odd", source)
    with pytest.raises(BadInput, match=message):
        USES[group]("odd")
    assert stage(recipe="sft").site.scheduler == "local"
    assert "StageKeys" in json_schema()["$defs"]


@pytest.mark.parametrize("group", USES)
def test_a_missing_plugin_is_named(group):
    with pytest.raises(BadInput, match="absent"):
        USES[group]("absent")


def test_a_scheduler_whose_launcher_is_missing_is_refused(install):
    install("schedulers", "lsf", SCHEDULER.replace("mpich", "jsrun"))
    with pytest.raises(BadInput, match="unknown launcher 'jsrun'"):
        resolve_site("lsf", Path())


def test_two_packages_with_one_name_are_both_named(install):
    install("schedulers", "lsf", SCHEDULER)
    install("schedulers", "lsf", SCHEDULER, package="other")
    with pytest.raises(PluginError, match=r"more than once(?=.*package theirs)(?=.*package other)"):
        scheduler_client("lsf", Path())


def test_a_built_in_name_cannot_be_taken_from_a_running_campaign(install):
    install("schedulers", "slurm", SCHEDULER)
    with pytest.raises(BadInput, match=r"slurm is declared more than once.*package theirs"):
        resolve_site("slurm", Path())
    assert type(scheduler_client("slurm", Path())).__name__ == "SlurmScheduler"


def test_damaged_metadata_hides_no_other_package(install, caplog):
    install("schedulers", "lsf", SCHEDULER)
    (install("schedulers", "x", "", package="other") / "entry_points.txt").write_bytes(b"[a]\n\xff")
    assert "lsf" in SCHEDULERS.names()
    assert "Cannot read the entry points" in caplog.text


def test_a_fault_in_a_client_is_silence_and_never_an_ended_job(install):
    install("schedulers", "lsf", SCHEDULER)
    client, request = scheduler_client("lsf", Path()), JobRequest("a", ("true",), 1, 60, Path(), Path())
    assert client.status(["left-out"])["left-out"].state == "unknown"
    info = client.status(["1"])["1"]
    assert info.state == "unknown"
    assert "lsf failed in status(): ZeroDivisionError" in info.reason
    with pytest.raises(Unanswered, match=r"lsf failed in submit.*17"):
        client.submit(request)
    with pytest.raises(Unanswered, match="lsf failed in find"):
        client.find("a")
    with pytest.raises(Refused, match="no template"):
        client.script(replace(request, name="b"))


def test_a_recipe_declares_the_kind_of_its_loss(install):
    install("recipes", "ppo", RECIPE.replace("{}", 'guard_kind="policy"'))
    assert stage(recipe="ppo").guard.kind == "policy"
    assert stage(recipe="ppo", guard={"kind": "loss"}).guard.kind == "loss"


def test_a_recipe_may_still_say_that_it_uses_our_library(install):
    install("recipes", "plain", RECIPE.replace("{}", "uses_campaign_train=True"))
    assert stage(recipe="plain").recipe == "plain"


@pytest.mark.parametrize("field", ["check_inputs", "objection"])
def test_a_recipe_may_refuse_its_inputs(install, field):
    install("recipes", "picky", RECIPE.replace("{}", f'{field}=lambda arguments, inputs: "needs some data"'))
    with pytest.raises(BadInput, match="needs some data"):
        stage(recipe="picky")
