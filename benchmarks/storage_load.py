"""What a job asks of the file system, on a real Slurm: `python -m benchmarks.storage_load`. Needs root.

`idle` counts the calls of a job that only trains. `reads` counts what each node reads of a large checkpoint.
"""

import argparse
import collections
import contextlib
import tempfile
import time
from pathlib import Path

import pytest

from campaign.artifacts import checksums
from tests.support.campaigns import Project
from tests.support.cluster import slurm_cluster
from tests.support.faulty_storage import FaultyStorage, build_library

# Megatron's layout. It then logs two steps a second, and looks for the stop file at each.
IDLE_TRAINER = """
import os, pathlib, sys, time
folder, kept, files = pathlib.Path(os.environ["CAMPAIGN_CHECKPOINTS"]), *map(int, sys.argv[1:])
for step in range(1, kept + 1):
    (saved := folder / f"iter_{step:07d}").mkdir()
    for name in (*(f"{number}.distcp" for number in range(files)), "metadata.json"):
        (saved / name).write_text("{}")
(folder / "latest_checkpointed_iteration.txt").write_text(str(kept))
while not os.path.exists(os.environ["CAMPAIGN_STOP_FILE"]):
    print(f"step: {(step := step + 1)} loss: 2.0")
    time.sleep(0.5)
"""
LARGE_TRAINER = """
[ "$RANK" = 0 ] || exit 0
if [ "$CAMPAIGN_ATTEMPT" = 1 ]; then
    mkdir "$CAMPAIGN_CHECKPOINTS/step-1" && cd "$_" && truncate -s 4G weights && touch .complete
    until [ -e "$GATE" ]; do sleep 0.1; done
    exit 1
fi
"""


@contextlib.contextmanager
def observed_project(cluster):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        project = Project(Path(name), patch)
        storage = FaultyStorage(build_library(project.root), project.folder, project.root / "control")
        project.use(cluster.env | storage.env)
        with contextlib.closing(project):
            yield project, storage
            project.cli("stop", "--now", code=None)


def committed(project):
    return len(list(project.dir.glob("stages/train/manifests/*.json")))


def idle(cluster, kept, files):
    with observed_project(cluster) as (project, storage):
        (project.folder / "idle.py").write_text(IDLE_TRAINER)
        project.start({"train": {"command": f"python idle.py {kept} {files}"}}, site="slurm")
        project.wait(lambda: time.sleep(1) or committed(project) == kept, "the commits", timeout=1500)
        time.sleep(3)
        storage.record_calls()
        time.sleep(60)
        calls = storage.calls()
    trainers = sum(call.path.endswith(("/stop", ".log")) for call in calls)
    print(f"{kept} checkpoints of {files} files: {len(calls)} calls a minute, {trainers} the trainer's")


def reads(cluster):
    def megabytes():
        calls = (
            call for call in storage.calls() if call.operation == "read" and call.path.endswith("weights")
        )
        return {
            host: count * checksums._BLOCK >> 20
            for host, count in collections.Counter(c.host for c in calls).items()
        }

    with observed_project(cluster) as (project, storage):
        storage.record_calls()
        stage = {"command": LARGE_TRAINER, "nodes": 4, "env": {"GATE": str(project.gate)}}
        project.start({"train": stage}, site="slurm")
        project.wait(lambda: committed(project), "the commit")
        head = project.stage()["attempts"][0]["hosts"][0]
        print(f"MiB read to commit 4 GiB, with {head} the head: {megabytes()}")
        storage.record_calls()
        project.gate.touch()
        resumed_from = project.until_settled()["stages"]["train"]["attempts"][1]["resumed_from"]
        print(f"MiB read to relaunch from step {resumed_from}: {megabytes()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["idle", "reads"])
    parts = parser.parse_args().parts
    with slurm_cluster(4) as cluster:
        if "reads" in parts:
            reads(cluster)
        if "idle" in parts:
            idle(cluster, 5, 400)
            idle(cluster, 5000, 1)


if __name__ == "__main__":
    main()
