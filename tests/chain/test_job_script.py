"""What a job's script makes of the environment that it inherits, under both real module systems.

The scripts are the real ones, with a program that prints its environment in the supervisor's place.
"""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.chain.submit import slot_request
from campaign.job.setup_undo import guess_start, undo_lines
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.plan.submitter import carried_variables, submitter_environment
from campaign.spec.load import resolve_stage
from campaign.spec.sites import resolve_site
from campaign_providers.script import job_script
from tests.support.modules import SYSTEMS, ModuleSite, program, python_environment

CRON = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent"}


@pytest.fixture(params=SYSTEMS)
def site(request, tmp_path):
    site = ModuleSite(tmp_path, request.param)
    site.add("fw/1.0")
    return site


def declare(folder, shell, earlier=None, **keys):
    stage = resolve_stage("a", {"command": "x"}, resolve_site({"name": "slurm", **keys}, folder), {}, folder)
    with mock.patch.dict(os.environ, shell, clear=True):
        carried = {"base_env": carried_variables(), "submitter": submitter_environment(earlier)}
    return StageVersion(stage=stage, origin="file", folder=str(folder), workdir=str(folder), **carried)


def start(folder, version, inherited, command="env -0"):
    """The job's exit code and log."""
    request = slot_request(RunDir(folder), version, 1, "job")
    request = replace(request, command=("/bin/bash", "-c", f"{command} >{folder}/out"))
    request.log.parent.mkdir(parents=True, exist_ok=True)
    request.log.write_text("")
    code = subprocess.run(["bash", "-c", job_script(request)], env=inherited).returncode
    return code, request.log.read_text()


def output(folder, version, inherited, command):
    code, log = start(folder, version, inherited, f"{{ {command}; }}")
    assert code == 0, log
    return (folder / "out").read_text().split()


@pytest.mark.parametrize("kind", ["venv", "conda"])
@pytest.mark.parametrize("order", ["{activate}", "module load fw; {activate}", "{activate}; module load fw"])
def test_the_users_environment_wins_over_a_module_whoever_submits(site, tmp_path, kind, order):
    activate = python_environment(tmp_path / "mine", kind)
    shell = site.environment(order.format(activate=activate), CRON)
    version = declare(tmp_path, shell, modules=["fw"])
    site.add("fw/2.0")
    teammate = site.environment(
        f"module load fw/2.0; {python_environment(tmp_path / 'theirs', 'conda')}", CRON
    )
    show = "command -v python; fw; echo $VIRTUAL_ENV" + (
        "$CONDA_PREFIX $FROM_ACTIVATION" if kind == "conda" else ""
    )
    wanted = "fw/1.0" if "module" in order else "fw/2.0"
    for inherited in (shell, CRON, teammate):
        python, module, prefix, *activated = output(tmp_path, version, inherited, show)
        assert (python, module, prefix) == (f"{tmp_path}/mine/bin/python", wanted, f"{tmp_path}/mine")
        assert activated == (["yes"] if kind == "conda" else [])


def test_an_environment_that_a_module_activated_is_not_the_users(site, tmp_path):
    prefix = site.add("ml/1.0", f"setenv CONDA_PREFIX {tmp_path}/soft/ml/1.0")
    (prefix / "conda-meta").mkdir()
    shell = site.environment("module load ml", CRON)
    assert output(tmp_path, declare(tmp_path, shell, modules=["fw"]), shell, "python") == ["fw/1.0"]


def test_a_python_that_setup_chooses_wins_unless_it_is_condas_base(site, tmp_path):
    site.add("lib/1.0", f"remove-path PATH {tmp_path}/soft/lib/1.0/bin", "prepend-path PATH /opt/lib")
    shell = site.environment(python_environment(tmp_path / "mine"), CRON)
    other = python_environment(tmp_path / "other", "conda")
    for setup, wanted in ([other, "module load lib"], "other"), ([other, "CONDA_DEFAULT_ENV=base"], "mine"):
        version = declare(tmp_path, shell, modules=["fw"], setup=setup)
        assert output(tmp_path, version, shell, "command -v python") == [f"{tmp_path}/{wanted}/bin/python"]


def test_a_venv_over_the_modules_python_needs_no_activation(site, tmp_path, monkeypatch):
    python_environment(tmp_path / "mine")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "mine"))
    shell = site.environment(base=CRON)
    assert output(tmp_path, declare(tmp_path, shell, modules=["fw"]), shell, "python") == ["fw/1.0"]
    (tmp_path / "mine/pyvenv.cfg").write_text("include-system-site-packages = true\n")
    version = declare(tmp_path, shell, modules=["fw"])
    assert output(tmp_path, version, shell, "command -v python") == [f"{tmp_path}/mine/bin/python"]


@pytest.mark.parametrize("written", ["modules", "setup", "strict setup that defines module"])
def test_a_module_stays_at_the_version_of_the_first_job(site, tmp_path, written):
    keys = {
        "modules": {"modules": ["fw"]},
        "setup": {"setup": ["module purge", "module load fw", "bash -c 'module list'"]},
    }.get(written, {"setup": [f"{site.login}\nset -eu\nmodule add fw"]})
    shell = site.environment(base=CRON)
    version = declare(tmp_path, shell, **keys)
    assert output(tmp_path, version, shell, "fw") == ["fw/1.0"]
    site.add("fw/2.0")
    assert output(tmp_path, version, CRON, "fw; declare -f module | grep -c campaign; true") == [
        "fw/1.0",
        "0",
    ]
    assert output(tmp_path, version.model_copy(update={"generation": 2}), shell, "fw") == ["fw/2.0"]


def test_an_update_from_another_shell_keeps_the_version_of_a_stage_that_has_not_begun(site, tmp_path):
    first = declare(tmp_path, site.environment("module load fw", CRON), modules=["fw"])
    site.add("fw/2.0")
    later = site.environment("module load fw/2.0", CRON)
    assert output(tmp_path, declare(tmp_path, later, first.submitter, modules=["fw"]), later, "fw") == [
        "fw/1.0"
    ]


@pytest.mark.parametrize("new", ["fw/2.0", "fw/1.0.1"])
def test_a_version_that_has_gone_is_named_with_the_way_to_take_the_new_one(site, tmp_path, new):
    shell = site.environment("module load fw", CRON)
    version = declare(tmp_path, shell, modules=["fw"])
    assert output(tmp_path, version, shell, "fw") == ["fw/1.0"]
    site.remove("fw/1.0")
    site.add(new)
    for inherited in (shell, CRON):
        code, log = start(tmp_path, version, inherited)
        assert code == 1
        assert f"fw/1.0, which no longer loads; the site now gives {new}" in log.splitlines()[-1]
        assert f"write {new} in place of fw" in log.splitlines()[-1]
        renewed = declare(tmp_path, inherited, version.submitter, modules=[new])
        assert output(tmp_path, renewed, inherited, "fw") == [new]


def test_a_failed_load_is_named_unless_the_line_allows_for_it(site, tmp_path):
    shell = site.environment(base=CRON)
    code, log = start(tmp_path, declare(tmp_path, shell, modules=["fw", "typo"]), shell)
    assert (code, log.splitlines()[-1]) == (1, "job set-up failed: `module load typo` failed with exit 1")
    code, log = start(
        tmp_path, declare(tmp_path, shell, setup=["module load typo || true", "ls /x/y"]), shell
    )
    assert (code, log.splitlines()[-1]) == (2, "job set-up failed with exit 2: ls /x/y")


def pins(folder):
    return RunDir(folder).module_pins("a", 1).read_text().splitlines()


def test_the_submitters_version_gives_way_under_another_compiler(tmp_path):
    site = ModuleSite(tmp_path, "lmod")
    for compiler, mpi in ("gcc/9", "openmpi/4.0"), ("gcc/12", "openmpi/4.1"):
        site.add(mpi)
        (tmp_path / compiler).mkdir(parents=True)
        (site.files / "openmpi").rename(tmp_path / compiler / "openmpi")
        (site.files / "gcc").mkdir(exist_ok=True)
        (site.files / compiler).write_text(f"#%Module\nprepend-path MODULEPATH {tmp_path / compiler}\n")
    shell = site.environment("module load gcc/9 openmpi", CRON)
    version = declare(tmp_path, shell, modules=["gcc/12", "openmpi"])
    code, log = start(tmp_path, version, shell, "openmpi")
    assert (code, (tmp_path / "out").read_text()) == (0, "openmpi/4.1\n"), log
    assert "openmpi/4.0, which the submitter had loaded, does not load here" in log
    assert pins(tmp_path) == ["gcc/12 gcc/12", "openmpi openmpi/4.1"]
    assert output(tmp_path, version, CRON, "openmpi") == ["openmpi/4.1"]


def test_the_submitters_version_gives_way_if_it_goes_before_the_first_job(site, tmp_path):
    shell = site.environment("module load fw", CRON)
    version = declare(tmp_path, shell, modules=["fw"])
    site.remove("fw/1.0")
    site.add("fw/2.0")
    assert output(tmp_path, version, shell, "fw") == ["fw/2.0"]
    assert pins(tmp_path) == ["fw fw/2.0"]


@pytest.mark.parametrize("otherwise", ["|| module load fw/1.0", "2>/dev/null || true"])
def test_a_line_may_allow_for_a_version_that_the_site_lacks(site, tmp_path, otherwise):
    shell = site.environment("module load fw", CRON)
    version = declare(tmp_path, shell, setup=[f"module load fw/0.9 {otherwise}"])
    assert output(tmp_path, version, shell, "fw; echo $LOADEDMODULES") == ["fw/1.0", "fw/1.0"]


@pytest.mark.parametrize(
    ("line", "final"),
    [
        ("module load fw/0.9", True),
        ("set -eu; module load fw/0.9", True),
        ("printf 'module load fw/0.9\\nfalse' >env.sh; . ./env.sh", False),
        ("module load fw/0.9 || true; false", False),
        ("module load fw/0.9 && true; (false)", False),
        ("module load fw/0.9 || module load typo", False),
        ("module load fw/0.5.1", False),
        ("module load fw/0.5", False),
    ],
)
def test_a_failure_is_final_only_if_a_version_that_has_gone_ends_the_setup(site, tmp_path, line, final):
    site.add("fw/0.5.1", "error {the licence server is away}")
    program(tmp_path / "report", f'echo "$7" >{tmp_path}/reported')
    shell = site.environment(base=CRON)
    version = declare(tmp_path, shell, setup=[line])
    with mock.patch.object(sys, "executable", str(tmp_path / "report")):
        code, log = start(tmp_path, version, shell)
    assert (code, (tmp_path / "reported").read_text().strip()) == (1, "final" if final else ""), log


@pytest.mark.parametrize("text", ["{lines}", "set -eu; prepare() {{ {lines}; }}; prepare"])
def test_a_sourced_file_that_defines_module_gets_pins_and_the_users_python(site, tmp_path, text):
    (tmp_path / "env.sh").write_text(text.format(lines=f"{site.login}; module load fw"))
    shell = site.environment(python_environment(tmp_path / "mine"), CRON)
    version = declare(tmp_path, shell, setup=["source env.sh"])
    assert output(tmp_path, version, shell, "command -v python") == [f"{tmp_path}/mine/bin/python"]
    assert pins(tmp_path) == ["fw fw/1.0"]


def test_setup_lines_see_the_shell_as_they_left_it(site, tmp_path):
    setup = [
        "mkdir -p scratch && export A=$_",
        "mkdir -p modules && export module_folder=$_",
        "false | true; export B=${PIPESTATUS[0]}; false || export C=module$?",
        "inner() { :; }; outer() { trap 'D+=x' RETURN; inner; export E=${D:-unset}; trap - RETURN; }; outer",
    ]
    shell = site.environment(base=CRON)
    found = output(tmp_path, declare(tmp_path, shell, setup=setup), shell, "echo $A $module_folder $B $C $E")
    assert found == ["scratch", "modules", "1", "module1", "unset"]


def test_an_earlier_releases_plan_keeps_the_modules_python_over_an_isolated_venv(site, tmp_path):
    shell = site.environment(python_environment(tmp_path / "mine"), CRON)
    version = declare(tmp_path, shell, modules=["fw"]).model_copy(update={"submitter": None})
    assert output(tmp_path, version, shell, "command -v python") == [f"{tmp_path}/soft/fw/1.0/bin/python"]
    (tmp_path / "mine/pyvenv.cfg").write_text("include-system-site-packages = true\n")
    assert output(tmp_path, version, shell, "command -v python") == [f"{tmp_path}/mine/bin/python"]


def test_a_launcher_that_only_the_job_has_is_found(tmp_path):
    program(tmp_path / "pals/launch", "echo launched")
    job = CRON | {"PATH": f"{tmp_path}/pals:/bin"}
    assert output(tmp_path, declare(tmp_path, CRON), job, "launch") == ["launched"]


def test_a_module_does_not_replace_the_users_thread_count(site, tmp_path):
    site.add("omp/1.0", "setenv OMP_NUM_THREADS 64")
    shell = site.environment("export OMP_NUM_THREADS=3", CRON)
    assert output(tmp_path, declare(tmp_path, shell, modules=["omp"]), CRON, "echo $OMP_NUM_THREADS") == ["3"]


def after_undo(before, after, inherited=None):
    script = 'eval "$(cat)"; exec env -0'
    lines = os.fsencode("; ".join(undo_lines(before, after)))
    dump = subprocess.run(
        ["bash", "-c", script], input=lines, env=CRON | (inherited or after), capture_output=True
    )
    assert dump.stderr == b""
    found = dict(entry.split("=", 1) for entry in os.fsdecode(dump.stdout).split("\0") if entry)
    return {name: value for name, value in found.items() if name in before | after | (inherited or {})}


VARIABLES = st.dictionaries(
    st.sampled_from(["A", "B", "c_1"]), st.binary().map(lambda value: os.fsdecode(value.replace(b"\0", b"'")))
)


@settings(max_examples=40)
@given(VARIABLES, VARIABLES)
def test_any_change_of_any_bytes_is_taken_back(before, after):
    assert after_undo(before, after) == before


def test_what_the_scheduler_gives_the_next_job_stays():
    before = {"TMPDIR": "/scratch/1", "SLURM_NTASKS": "4"}
    after = {"TMPDIR": "/tmp", "CUDA_VISIBLE_DEVICES": "0", "SLURM_MPI_TYPE": "pmix"}
    given_next = {"TMPDIR": "/scratch/2", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert after_undo(before, after, after | given_next) == given_next


def test_the_start_of_an_earlier_releases_job_is_guessed_from_its_setup(tmp_path):
    setup = ["export LIBS=/nccl:$LIBS", 'export FLAGS="${FLAGS} -g"; export NEW=1', "export ONLY=/a:$ONLY"]
    version = declare(tmp_path, CRON, setup=setup, env={"PROXY": "p"})
    left = {
        "LIBS": "/nccl:/nccl:/mine",
        "FLAGS": "-O -g",
        "NEW": "1",
        "ONLY": "/a:",
        "PROXY": "p",
        "TOKEN": "t",
    }
    wanted = {"LIBS": "/mine", "FLAGS": "-O", "TOKEN": "t", "PATH": CRON["PATH"]}
    assert guess_start(version, left | {"PATH": "/module/bin:/usr/bin:/bin"}) == wanted
