"""How long recovery takes with default settings, for an unchanged gloo script.

    python -m benchmarks.recovery [SCENARIO...]

The Slurm scenarios need root and start a real four-node Slurm with its default node timeout of 300 s.
Exits 1 if a scenario misses its target, blames the wrong host, or kills a healthy job.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.campaigns import Project, toy
from tests.support.cluster import slurm_cluster


def stepping_again(project, since):
    """Seconds until the second attempt logs a step."""
    curve = project.dir / "stages/train/curves/attempt-000002.csv"
    rows = project.wait(lambda: curve.exists() and curve.read_text().splitlines()[2:], "a step", timeout=300)
    return float(rows[0].split(",")[0]) - since


def lose_node(project, stack, fault, host, spares, target):
    slurm = stack.enter_context(slurm_cluster(CLUSTER_SLURMD_TIMEOUT="300"))
    stack.callback(project.close)
    project.use(slurm.env)
    project.start({"train": toy("--gloo --pace 0.1 --until /nowhere", nodes=3, spares=spares)}, site="slurm")
    project.until_saved()
    struck = time.time()
    slurm.do(fault, host)
    seconds = stepping_again(project, struck)
    first, second = project.stage()["attempts"]
    same_job = first["job"] == second["job"]
    right = (
        first["blame"] == [host]
        and host not in second["hosts"]
        and same_job == (spares > 0 and host != "sl1")
    )
    words = f"training again after {seconds:.0f} s in {'the same' if same_job else 'the next'} job"
    return right and seconds <= target, f"{words}, blamed {first['blame']}"


def wedge(project, stack):
    stack.callback(project.close)
    project.start(
        {"train": toy("--gloo --pace 0.1 --until /nowhere --fault hang:30:rank=1", nodes=2, spares=1)}
    )
    project.wait(lambda: len(project.stage()["attempts"]) > 1, "the relaunch")
    first, second = project.stage()["attempts"]
    seconds = second["started"] - project.trace("fault")[0]["time"]
    return first["blame"] == [
        "node2"
    ] and seconds <= 75, f"relaunched after {seconds:.0f} s, blamed {first['blame']}"


def spin(project, stack, fault):
    """The victims spin in a native thread and report nothing pending, as under XCCL."""
    slurm = stack.enter_context(slurm_cluster(CLUSTER_SLURMD_TIMEOUT="300"))
    stack.callback(project.close)
    project.use(slurm.env)
    trainer = toy(f"--gloo --spin --pace 0.1 --until /nowhere {fault}", nodes=3, spares=1)
    project.start({"train": trainer}, site="slurm")
    project.wait(lambda: project.trace("fault"), "the fault")
    project.wait(lambda: len(project.stage()["attempts"]) > 1, "the relaunch", timeout=300)
    first, second = project.stage()["attempts"]
    struck = project.trace("fault")[0]
    seconds = second["started"] - struck["time"]
    right = first["blame"] == [struck["host"]] and struck["host"] not in second["hosts"]
    return right and seconds <= 180, f"relaunched after {seconds:.0f} s, blamed {first['blame']}"


def stay_healthy(project, stack, command):
    stack.callback(project.close)
    project.write({"train": toy(nodes=2) | {"command": command}})
    attempts = project.run()["stages"]["train"]["attempts"]
    return len(attempts) == 1, f"finished in {len(attempts)} attempt(s)"


SCENARIOS = {
    "killed": functools.partial(lose_node, fault="kill-node", host="sl2", spares=1, target=60),
    "frozen": functools.partial(lose_node, fault="freeze-node", host="sl2", spares=1, target=60),
    "cut": functools.partial(lose_node, fault="cut-node", host="sl2", spares=1, target=60),
    "head": functools.partial(lose_node, fault="kill-node", host="sl1", spares=1, target=120),
    "no-spare": functools.partial(lose_node, fault="kill-node", host="sl2", spares=0, target=120),
    "wedge": wedge,
    "victims-spin": functools.partial(spin, fault="--fault hang:33:rank=1"),
    "culprit-spins": functools.partial(spin, fault="--fault spin:33:rank=1"),
    "culprit-loops": functools.partial(spin, fault="--fault loop:33:rank=1"),
    "culprit-has-gil": functools.partial(spin, fault="--fault spin-gil:33:rank=1"),
    "victim-has-gil": functools.partial(spin, fault="--fault spin:33:rank=1 --gil 2:33"),
    "slow-start": functools.partial(stay_healthy, command="sleep $((90 * RANK)); python toy.py --gloo"),
    "first-save": functools.partial(
        stay_healthy, command="python toy.py --gloo --every 20 --fault save:20:rank=0"
    ),
    "first-evaluation": functools.partial(
        stay_healthy, command="python toy.py --gloo --fault compute:18:rank=0"
    ),
}


def main(names):
    missed = False
    for name in names or SCENARIOS:
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            met, words = SCENARIOS[name](
                Project(root, stack.enter_context(pytest.MonkeyPatch.context())), stack
            )
        print(
            f"{name:<17} {'ok' if met else 'MISSED':<6} {words} (load {os.getloadavg()[0]:.1f})", flush=True
        )
        missed |= not met
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
