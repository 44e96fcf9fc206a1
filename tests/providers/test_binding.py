"""Which cores and GPUs a launcher gives to ranks, to a command that has a node to itself, and to agents."""

import json
import os
import random
import shutil
import sys

import pytest

from campaign_providers.launcher_args import Purpose, without
from tests.providers.test_launchers import AS_ROOT, only_launch
from tests.support.cluster import require, slurm_cluster

WHOLE = {"all_cores": True, "all_devices": True}


def passed_on(name, arguments, **fields):
    plain = only_launch(name, **fields).argv
    longer = only_launch(name, extra_args=tuple(arguments.split()), **fields).argv
    command = 3 if name == "mpich" else 1  # words
    return " ".join(longer[len(plain) - command : -command])


@pytest.mark.parametrize(
    ("name", "arguments", "whole_node", "agent"),
    [
        ("srun", "--cpus-per-task=7 --gpus-per-node=8", "--gpus-per-node=8", ""),
        ("srun", "-c7 -c 7 --exact --gpu-bind closest --mpi=pmi2 -p a", "--mpi=pmi2 -p a", "-p a"),
        ("srun", "-l -G4 --comment=x select_gpu.sh -v", "-l -G4 --comment=x", "--comment=x"),
        ("pals", "--depth 16 -d16 --pmi=pmix --env A=1 tile.sh", *["--pmi=pmix --env A=1"] * 2),
        (
            "mpich",
            "-launcher ssh -bind-to core -genv A 1 -disable-x",
            *["-launcher ssh -genv A 1 -disable-x"] * 2,
        ),
        (
            "openmpi",
            "--mca plm rsh --map-by core --allow-run-as-root",
            *["--mca plm rsh --allow-run-as-root"] * 2,
        ),
    ],
)
def test_each_launch_gets_the_arguments_that_are_for_it(name, arguments, whole_node, agent):
    assert passed_on(name, arguments) == arguments
    assert passed_on(name, arguments, **WHOLE) == whole_node
    assert passed_on(name, arguments, helper=True) == agent


@pytest.mark.parametrize("srun", [True, False])
def test_sorting_arguments_loses_and_invents_none(srun):
    words = [
        "-c",
        "-c7",
        "7",
        "--mca",
        "a=b",
        "--depth",
        "--gres=gpu:1",
        "--exact",
        "-",
        "--",
        "",
        "x.sh",
        "-d",
    ]
    rng = random.Random(0)
    for _ in range(500):
        arguments = tuple(rng.choices(words, k=rng.randrange(7)))
        parts = [without(arguments, set(Purpose) - {purpose}, srun=srun) for purpose in Purpose]
        assert without(arguments, (), srun=srun) == arguments
        assert sorted(word for part in parts for word in part) == sorted(arguments)


@pytest.mark.parametrize(
    ("srun", "options", "wrapper"),
    [
        (False, "--no-transfer", "gpu_tile_compact.sh"),
        (False, "--no-transfer", "bind -v"),
        (False, "--verbose", "bind"),
        (False, "-disable-auto-cleanup", "bind"),
        (False, "--unheard-of", "./bind.py 4"),
        (False, "-launcher-exec ssh.sh -s all --env A=b.sh", "bind"),
        (True, "--overcommit", "bind"),
        (True, "--nodelist a -u", "bind"),
        (True, "--prolog before.sh", "bind.sh"),
    ],
)
def test_a_wrapper_is_not_taken_for_the_value_of_an_option(srun, options, wrapper):
    arguments = f"{options} {wrapper}".split()
    assert without(arguments, [Purpose.RANK_DEVICES], srun=srun) == tuple(options.split())


def test_pals_is_told_not_to_bind_a_command_that_has_the_node():
    assert only_launch("pals", cpu_bind="list:1:2", **WHOLE).argv[-3:] == ("--cpu-bind", "none", "x")


DRIVER = """
import json, os, subprocess, sys
from pathlib import Path
from campaign_providers.launchers import Placement, launcher

SAY = "import os; print('SEEN', len(os.sched_getaffinity(0)), os.environ.get('CUDA_VISIBLE_DEVICES'))"
KINDS = {"ranks": {}, "node": {"all_cores": True, "all_devices": True}, "agent": {"helper": True}}
Path("hosts").write_text("sl2\\n")
seen = {}
for name, bind, arguments in json.loads(sys.argv[1]):
    for kind, fields in KINDS.items():
        placement = Placement(("sl2",), 1, Path("hosts").absolute(), bind, tuple(arguments), **fields)
        (launch,) = launcher(name).launches(placement, [sys.executable, "-ISc", SAY], os.environ)
        done = subprocess.run(launch.argv, env=launch.env, input="", capture_output=True, text=True)
        seen[f"{name} {kind}"] = done.stdout.partition("SEEN")[2].split() or done.stderr
Path("seen").write_text(json.dumps(seen))
"""


@pytest.fixture
def binding_slurm():
    """It binds every task unless it is told not to."""
    programs = [shutil.which(f"mpiexec.{name}") for name in ("mpich", "openmpi")]
    require(all(programs), "needs MPICH and Open MPI")
    if not 2 <= os.cpu_count() == len(os.sched_getaffinity(0)):
        pytest.skip("needs two CPUs or more, and all of the machine's")
    conf = "TaskPlugin=task/affinity\nTaskPluginParam=threads"
    with slurm_cluster(
        2, CLUSTER_CPUS=str(os.cpu_count()), CLUSTER_GPUS="1", CLUSTER_EXTRA_CONF=conf
    ) as slurm:
        yield slurm


@pytest.mark.slurm
def test_real_launchers_bind_ranks_and_give_the_others_the_whole_node(binding_slurm, tmp_path):
    cases = [
        ("srun", None, ["-c1"]),
        ("mpich", "user:0", []),
        ("openmpi", "hwthread", ["--use-hwthread-cpus"]),
    ]
    (tmp_path / "driver.py").write_text(DRIVER)
    binding_slurm.client(
        *f"sbatch --wait -N2 -n4 --exclusive -c1 --gpus-per-task=1 -D {tmp_path} -o log".split(),
        "--export=ALL,SRUN_CPUS_PER_TASK=1," + ",".join(f"{name}=1" for name in AS_ROOT),
        f"--wrap={sys.executable} driver.py '{json.dumps(cases)}'",
    )
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen["srun ranks"] == ["1", "0"]
    for name, _, _ in cases:
        assert seen[f"{name} ranks"][0] == "1", seen
        assert seen[f"{name} node"] == seen[f"{name} agent"] == [str(os.cpu_count()), "0,1"], seen
