"""`campaign doctor` against real faults. Each run has several, as each takes half a minute."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.pbs import pbs_cluster
from tests.support.spoilt_torch import spoilt_python

needs_two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="binds processes to CPUs"
)


def environment(folder):
    """A virtual environment with neither torch nor this package."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin"


def wrapper(project, script):
    """A `python` without torch that first runs these lines of bash."""
    python, real = project.folder / "bin" / "python", environment(project.root / "plain") / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/bash\npython={real}\n{script}\nexec "$python" "$@"\n')
    python.chmod(0o755)
    return "bin/python train.py"


def examine(project, *flags, site="local", **keys):
    project.write({"small": {"command": "true"}, "train": {"nodes": 4} | keys}, site=site)
    verdict = project.json("doctor", "demo.yaml", *flags, code=1)
    failed = {check["name"]: check for check in verdict["checks"] if check["ok"] is False}
    assert all(check["detail"] and check["next"] for check in failed.values())
    project.wait(lambda: not project.processes(), "every process to leave")
    return verdict, failed


def blocked(verdict):
    return [check["name"] for check in verdict["checks"] if check["ok"] is None]


@pytest.mark.slow
@pytest.mark.torch
def test_a_healthy_site_passes_and_leaves_nothing(project):
    before = set(project.folder.iterdir())
    lines = project.cli("doctor", "--site", "local").stdout.splitlines()
    for start in (
        "scheduler local",
        "ok        an all-reduce is right: 2 ranks, gloo, ",
        "ok        our checkpointer saves and loads",
        "ok        a hung rank is named, and the job goes on",
        "ok        a spare takes a failed node's place: node2 for node1",
        "not tried an all-reduce crosses nodes: this site's nodes are all one machine",
    ):
        assert any(line.startswith(start) for line in lines), lines
    assert set(project.folder.iterdir()) == before


@pytest.mark.slow
def test_a_module_that_hides_the_users_python_in_the_second_job_and_too_many_threads(project):
    users, modules = environment(project.root / "mine"), environment(project.root / "module")
    project.use({"PATH": f"{users}:{os.environ['PATH']}"})
    seen = project.root / "seen"
    # As if the system had been updated between the jobs, and whatever order the job gives to PATH.
    setup = f"if [ -e {seen} ]; then rm {users}/python; export PATH={modules}:$PATH; fi; touch {seen}"
    verdict, failed = examine(
        project,
        "--nodes=1",
        site={"name": "local", "setup": [setup]},
        command="python train.py",
        env={"OMP_NUM_THREADS": "20800"},
    )
    assert (list(failed), blocked(verdict)) == (
        [
            "ranks run in your virtual environment",
            "the second job has the first's modules and Python",
            "ranks start no more threads than they have CPUs",
        ],
        [],
    )
    difference = failed["the second job has the first's modules and Python"]["log"][0]
    assert difference == f"python: {users}/python in the first job, {modules}/python in the second"
    why = {check["name"]: check["detail"] for check in verdict["not_tried"]}
    assert why["an all-reduce is right"] == f"{users}/python has no torch"
    assert "one node" in why["a spare takes a failed node's place"]


@pytest.mark.slow
@needs_two_cpus
def test_ranks_on_one_cpu_and_a_wrapper_that_hides_who_died(project):
    script = f"""
        taskset -cp {min(os.sched_getaffinity(0))} $$ >/dev/null
        exec 2>/dev/null
        [ $CAMPAIGN_ATTEMPT$RANK = 30 ] && {{ "$python" "$@" & kill -STOP $$; }}  # both hosts seem hung
        "$python" "$@"; status=$?; exit $((status > 128 ? 3 : status))
    """
    _, failed = examine(project, command=wrapper(project, script), ranks_per_node=2)
    assert list(failed) == [
        "each rank has a CPU to itself",
        "a killed rank is named, and the job goes on",
        "a hung rank is named, and the job goes on",
        "a spare takes a failed node's place",
    ]
    assert "exited with code 3" in failed["a killed rank is named, and the job goes on"]["detail"]


@pytest.mark.slow
@needs_two_cpus
def test_a_node_process_on_one_cpu_and_a_checkpoint_that_changes(project):
    script = f"""
        [ -n "$PET_NNODES" ] && taskset -cp {min(os.sched_getaffinity(0))} $$ >/dev/null
        if [ $CAMPAIGN_ATTEMPT = 2 ]; then
            cp -r "$CAMPAIGN_RESUME" {project.root}/step-1; chmod -R u+w {project.root}/step-1
            export CAMPAIGN_RESUME={project.root}/step-1; echo >>$CAMPAIGN_RESUME/shard-0
        fi
    """
    verdict, failed = examine(project, "--nodes=1", command=wrapper(project, script))
    assert list(failed) == [
        "`launch: nodes` gives a node's process its CPUs",
        "a save is committed and resumed",
    ]
    assert "does not hold what was written" in failed["a save is committed and resumed"]["log"][0]
    assert blocked(verdict) == ["a killed rank is named, and the job goes on"]


@pytest.mark.slow
@pytest.mark.torch
def test_a_wrong_product_no_devices_and_a_collective_that_aborts(project):
    python = spoilt_python(project.root, node1="abort", node2="wrong product")
    verdict, failed = examine(
        project,
        site={"name": "local", "devices_per_node": 4},
        command=f"{python} train.py",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert list(failed) == [
        "a matrix product is right",
        "each rank has an accelerator",
        "an all-reduce is right",
    ]
    assert failed["a matrix product is right"]["detail"] == "it was wrong on cpu of node2"
    aborted = failed["an all-reduce is right"]
    assert "Attempting to use an MPI routine before initializing MPICH" in aborted["log"]
    passed = [check["name"] for check in verdict["checks"] if check["ok"]]
    assert {"a hung rank is named, and the job goes on", "a spare takes a failed node's place"} <= set(passed)


def test_a_set_up_that_fails_is_quoted_without_its_secrets(project):
    project.use({"WANDB_API_KEY": "0123secret4567"})
    setup = "echo $WANDB_API_KEY https://me:pass1234@host/x; MY_TOKEN=typed-here false"
    verdict, failed = examine(project, site={"name": "local", "setup": [setup]}, command="python train.py")
    (check,) = failed.values()
    assert check["log"][0] == "[hidden] https://[hidden]@host/x"
    assert check["log"][1] == "job set-up failed with exit 1: MY_TOKEN=[hidden] false"
    assert [each["name"] for each in verdict["checks"] if each["ok"]] == [
        "this machine can submit a job",
        "no job is left in the queue",
    ]


def test_a_python_that_is_missing_fails_the_launch(project):
    _, failed = examine(project, "--nodes=1", command="/absent/python train.py")
    assert "/absent/python" in failed["the launcher starts ranks"]["detail"]
    assert {"the successor waits its turn", "the successor resumes and commits"} <= failed.keys()


@pytest.mark.slow
def test_nodes_without_the_schedulers_commands_or_agents(project):
    with pbs_cluster(project.root, clients_on_nodes=False) as pbs:
        project.use(pbs.env)
        launcher = project.root / "launcher" / "mpiexec"
        launcher.parent.mkdir()
        launcher.write_text(
            f'#!/bin/bash\n[[ "$*" = *" agent "* ]] || exec {shutil.which("mpiexec")} "$@"\nexit 1\n'
        )
        launcher.chmod(0o755)
        project.use({"PATH": f"{launcher.parent}:{os.environ['PATH']}"})
        _, failed = examine(project, "--nodes=1", site="pbs", command=wrapper(project, ""))
        assert pbs.queue() == []
    assert {
        "a job can queue its successor",
        "a job can ask for its deadline",
        "heartbeats get through",
    } <= failed.keys()
    assert failed["a hung rank is named, and the job goes on"]["next"] == "mend the heartbeats first"


def test_a_refusal_and_a_queue_that_takes_too_long(project):
    with pbs_cluster(project.root, refusal="the project has no allocation") as pbs:
        project.use(pbs.env)
        verdict, failed = examine(project, site="pbs", command="python train.py")
        assert "no allocation" in failed["this machine can submit a job"]["detail"]
        assert not any(check["ok"] for check in verdict["checks"])
        pbs.refusal, pbs.maintenance = None, 1
        _, failed = examine(project, "--timeout=2s", site="pbs", command="python train.py")
        assert list(failed) == ["a job starts, and sees the run directory", "no job is left in the queue"]
        assert pbs.queue() == []
