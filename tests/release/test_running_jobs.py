"""Jobs that the release started go on using the installed package, after it has been upgraded."""

import ast
import importlib.util
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import campaign
from tests.release import frozen, nodes
from tests.release.archive import recorded
from tests.release.compare import differences, newly_required
from tests.release.names import describe_all

PYTHON = sys.executable
PACKAGE = Path(campaign.__file__).parent
NODES, PATHS = recorded("nodes"), recorded("paths")

linux = pytest.mark.skipif(sys.platform != "linux", reason="the recorded job ran on Linux")


@linux
@pytest.mark.parametrize("restart", ["cold", pytest.param("warm", marks=pytest.mark.torch)])
def test_agent_and_shim_obey_the_releases_supervisor(tmp_path, restart):
    heard = nodes.supervise(PYTHON, tmp_path, NODES["jobs"][restart])
    assert differences(NODES["heard by the supervisor"][restart], heard) == []


@linux
def test_shim_and_hook_tell_the_releases_agent_what_it_reads(tmp_path):
    assert (
        differences(NODES["heard by the agent"], nodes.listen(PYTHON, tmp_path, NODES["jobs"]["cold"])) == []
    )


@linux
def test_a_new_agent_understands_the_releases_shim_and_hook(tmp_path):
    heard = nodes.rejoin(PYTHON, tmp_path, NODES["jobs"]["cold"], NODES["said by the shim and hook"])
    assert differences(NODES["heard from a new agent"], heard) == []


def test_the_stored_command_for_a_lost_head_node_still_has_its_flags():
    python, *arguments = NODES["jobs"]["cold"]["agents.json"]["rescue"]
    assert python == "<PYTHON>"
    usage = subprocess.check_output([PYTHON, *arguments, "--help"], text=True)
    assert {"--witness", "--lost"} <= set(re.findall(r"--\w+", usage))


def test_the_shell_functions_that_queued_scripts_call():
    script = '. "$0" && declare -F campaign_start campaign_before_setup campaign_after_setup'
    assert len(subprocess.check_output(["bash", "-c", script, PACKAGE / "chain/job_setup.sh"]).split()) == 3


def test_names_that_are_imported_late():
    today = describe_all(frozen.NAMES)
    assert differences(PATHS["names"], today) + newly_required(PATHS["names"], today) == []


@pytest.mark.torch
def test_functions_that_stored_plans_name():
    today = describe_all(frozen.RECIPES)
    assert differences(PATHS["recipes"], today) + newly_required(PATHS["recipes"], today) == []


def names_used(module):
    """Each name that a module takes from `campaign.node` when it runs, as (module, name)."""
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("campaign.node"):
            for alias in node.names:
                if not importlib.util.find_spec(node.module).submodule_search_locations:
                    yield node.module, alias.name
                else:
                    bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                    yield f"{node.module}.{alias.name}", None
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in bound:
            yield bound[node.value.id], node.attr


@pytest.mark.parametrize("process", frozen.LATE)
def test_late_imports_need_nothing_new_of_the_modules_that_are_loaded_already(process):
    loaded, needed = PATHS["loaded"][process], set()
    late = [module for module in frozen.LATE[process] if module not in loaded]
    for module in late:  # which grows
        for other, name in names_used(module):
            if other in loaded:
                needed.add((other, name))
            elif other not in late:
                late.append(other)
    assert needed
    assert [(module, name) for module, name in needed if name and name not in loaded[module]] == []


@pytest.mark.parametrize("name", frozen.FILES)
def test_files_on_stored_command_lines(name):
    assert (PACKAGE / name).is_file()


def test_entry_points():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    today = {f"{group}/{name}": target for group, points in groups.items() for name, target in points.items()}
    assert differences(PATHS["entry points"], today) == []


def test_the_text_of_the_globus_function_and_so_its_id_is_the_same():
    function = pkgutil.resolve_name("campaign.remote.function:campaign_remote")
    assert inspect.getsource(function) == PATHS["remote function"]


def test_the_registered_globus_function_still_gets_an_answer(project, released):
    released("stopped")
    project.use({"CAMPAIGN_REMOTE_STATE": str(project.root)})
    endpoint = {}
    exec(PATHS["remote function"], endpoint)
    reply = endpoint["campaign_remote"]({"version": 1, "action": "status", "dir": str(project.dir)})
    expected = {"version": 1, "ok": True, "code": 0, "name": "demo", "state": "stopped", "duplicate": False}
    expected |= {"action": "status", "dir": str(project.dir), "transferring": False, "messages": []}
    assert differences(expected | {"status": {"stages": {"train": {"step": 40}}}}, reply) == []


def check_signatures(package):
    """The release reads every entry of this folder as TOML, and fails on a kind that it does not know."""
    files = sorted((package / frozen.SIGNATURES).iterdir())
    assert {file.stem for file in files} >= {"devices", "launchers", "networks", "python", "storage"}
    for file in files:
        programs = tomllib.loads(file.read_text("utf-8")).values()
        assert programs, file.name
        for kind, patterns in (entry for program in programs for entry in program.items()):
            assert kind in PATHS["signature kinds"], file.name
            assert isinstance(patterns, list), file.name
            for pattern in patterns:
                for placeholder, meaning in PATHS["signature placeholders"].items():
                    pattern = pattern.replace(placeholder, meaning)
                assert not re.search(r"(?<!\?P)<[A-Z_]+>", pattern), f"{file.name}: {pattern}"
                re.compile(pattern)


def test_signatures_are_where_and_as_the_release_reads_them():
    check_signatures(PACKAGE)


def test_a_wheel_has_the_files_too(tmp_path):
    root = Path(__file__).parents[2]
    for folder in ("campaign", "providers", "recipes"):
        shutil.copytree(
            root / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([PYTHON, "-c", build], cwd=tmp_path, check=True)
    shutil.unpack_archive(next(tmp_path.glob("dist/*.whl")), tmp_path / "wheel", "zip")
    package = tmp_path / "wheel/campaign"
    check_signatures(package)
    assert [
        name for name in (*frozen.FILES, "chain/job.py", "chain/rescue.py") if not (package / name).is_file()
    ] == []
