import json
import shutil
import sys
from pathlib import Path

import pytest

from campaign_providers.launchers import Placement, launcher
from tests.providers import launch_driver
from tests.providers.bench import SLURM_MARKS, on
from tests.support.cluster import require
from tests.support.waiting import wait_for

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
each_launcher = pytest.mark.parametrize(
    ("bench", "name"),
    [
        ("local", "local"),
        ("pbs", "mpiexec"),
        *(pytest.param("slurm", name, marks=SLURM_MARKS) for name in ("srun", "mpich", "openmpi")),
    ],
    indirect=["bench"],
)


def drive(bench, name, scenario, **fields):
    if name in ("mpich", "openmpi"):
        require(shutil.which(f"mpiexec.{name}"), f"mpiexec.{name} is not installed")
    command = (sys.executable, launch_driver.__file__, bench.kind, name, scenario)
    return bench.submit(command, nodes=3, env=AS_ROOT, **fields)


def result(bench, job):
    path = bench.folder / "result"
    wait_for(lambda: path.exists() or "Traceback" in bench.log(job), "the launches to end")
    assert path.exists(), bench.log(job)
    return json.loads(path.read_text())


def ranks(bench):
    return [path.read_text().split("|") for path in sorted(bench.folder.glob("rank.*"))]


@each_launcher
def test_ranks_run_in_blocks_on_a_subset_beside_a_helper(bench, name):
    job = drive(bench, name, "beside_a_helper")
    outcome = result(bench, job)
    assert set(outcome["codes"]) == {0}, bench.log(job)
    assert [path.suffix for path in sorted(bench.folder.glob("rank.*"))] == [".0", ".1", ".2", ".3"]
    assert [rank[1:] for rank in ranks(bench)] == [[str(bench.folder), launch_driver.VALUE, ""]] * 4
    if bench.kind == "slurm":
        first, _, third = outcome["hosts"]
        assert [rank[0] for rank in ranks(bench)] == [first, first, third, third]


@each_launcher
def test_a_failing_rank_fails_the_launch_and_spares_the_others(bench, name):
    job = drive(bench, name, "one_rank_fails")
    assert any(result(bench, job)["codes"]), bench.log(job)
    assert (bench.folder / "lived").exists() or name == "openmpi", bench.log(job)


@on("slurm")
def test_srun_launches_while_a_killed_step_lingers_on_a_frozen_node(bench):
    job = drive(bench, "srun", "past_a_frozen_node", survive_node_loss=True)
    wait_for(lambda: len(list(bench.folder.glob("stuck.*"))) == 8, "the first launch")
    victim = (bench.folder / "stuck.7").read_text().split("|")[0]
    bench.cluster.do("freeze-node", victim)
    try:
        (bench.folder / "frozen").touch()
        assert result(bench, job)["codes"] == [0], bench.log(job)
    finally:
        bench.cluster.do("revive-node", victim)
    assert len(ranks(bench)) == 8
    assert victim not in {rank[0] for rank in ranks(bench)}


def only_launch(name, env=None, hosts=("a", "b"), **fields):
    (launch,) = launcher(name).launches(Placement(hosts, 12, Path("/run/hosts"), **fields), ["x"], env or {})
    return launch


def test_pals_gets_its_documented_flags():
    ranks = only_launch("pals", cpu_bind="list:1-8:9-16", extra_args=("--pmi=pmix",))
    assert " ".join(ranks.argv) == (
        "mpiexec -n 24 --ppn 12 --hostfile /run/hosts --envall --cpu-bind list:1-8:9-16 --pmi=pmix x"
    )
    assert only_launch("pals", cpu_bind="depth", helper=True).argv[-4:] == (
        "--cpu-bind",
        "none",
        "--no-vni",
        "x",
    )


def test_a_helper_step_drops_the_resources_of_ranks():
    job = {"SLURM_GPUS_PER_TASK": "1", "SLURM_MEM_PER_CPU": "1", "SLURM_CPU_BIND": "x", "SLURM_JOB_ID": "4"}
    assert job.keys() & only_launch("srun", job, helper=True).env.keys() == {"SLURM_JOB_ID"}
    assert job.keys() - only_launch("srun", job).env.keys() == {"SLURM_CPU_BIND"}


def test_a_long_node_list_goes_by_file():
    hosts = tuple(f"frontier{number:05}" for number in range(9472))
    assert "--nodelist=/run/hosts" in only_launch("srun", hosts=hosts).argv


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("mpiexec (OpenRTE) 4.1.4", "--map-by"),
        ("mpiexec (Open MPI) 5.0.3", "--map-by"),
        ("HYDRA build details:", "-genvall"),
        ("mpiexec version 1.2.12 revision d3dd612f9372", "--envall"),
        ("something else", "-ppn"),
    ],
)
def test_mpiexec_finds_its_flavour(tmp_path, version, flag):
    (tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'\n")
    (tmp_path / "mpiexec").chmod(0o755)
    assert flag in only_launch("mpiexec", {"PATH": str(tmp_path)}).argv


def test_the_mpiexec_that_comes_with_pbs_is_passed_over(tmp_path):
    for folder, version in (("pbs", "pbs_version = 23.06.06"), ("mpi", "mpiexec (OpenRTE) 4.1.4")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / folder / "mpiexec").chmod(0o755)
    argv = only_launch("mpiexec", {"PATH": f"{tmp_path}/pbs:{tmp_path}/mpi"}).argv
    assert (argv[0], "--map-by" in argv) == (f"{tmp_path}/mpi/mpiexec", True)
