"""What a job asks of the file system. `benchmarks/storage_load.py` measures it at full size."""

import collections
import json
import os

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.artifacts import checksums
from campaign.artifacts.checksums import FilePart
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.verification import Verifier
from campaign.job.spread_hasher import share_out
from campaign.journal.layout import RunDir
from campaign.journal.lease import newest_lease
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.stage import Stage

MEGABYTES = 192

# Saves one large file, dies twice once that is committed, and says what it was given to resume from.
TRAINER = f"""
set -e
[ "$RANK" = 0 ] || exit 0
cd "$CAMPAIGN_CHECKPOINTS"
save() {{ mkdir step-$1; truncate -s $2 step-$1/w; touch step-$1/.complete; }}
case $CAMPAIGN_ATTEMPT in
1) save 1 1K; save 2 {MEGABYTES}M; until [ -e "$GATE.1" ]; do sleep 0.1; done; exit 1;;
2) echo "step: 3 loss: 1.0"; until [ -e "$GATE.2" ]; do sleep 0.1; done; exit 1;;
esac
"""


@pytest.mark.slow
def test_a_large_checkpoint_is_read_once_by_the_other_nodes_and_damage_is_still_caught(project, storage):
    def reads_by_process():
        calls = (
            call for call in storage.calls() if call.operation == "read" and call.path.endswith("step-2/w")
        )
        return collections.Counter(call.pid for call in calls)

    storage.record_calls()
    project.start({"train": {"command": TRAINER, "nodes": 4, "env": {"GATE": str(project.gate)}}})
    project.wait(lambda: (project.stage()["checkpoint"] or {}).get("step") == 2, "the commit")
    blocks, at_commit = (MEGABYTES << 20) // checksums._BLOCK, reads_by_process()
    assert (at_commit.total(), len(at_commit)) == (blocks, 3)
    assert max(at_commit.values()) <= blocks / 2
    head = project.supervisor().pid

    project.gate.with_suffix(".1").touch()
    project.wait(lambda: project.stage()["step"] == 3, "the relaunch")
    assert reads_by_process() == at_commit

    file = project.dir / "stages/train/checkpoints/step-2/w"
    before = file.stat()
    with open(file, "r+b") as stream:
        stream.seek(150 << 20)
        stream.write(b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.json("artifacts", "verify", code=1)["damaged"][0]["ref"] == "train@2"
    assert psutil.pid_exists(head)
    project.gate.with_suffix(".2").touch()
    attempts = project.until_settled()["stages"]["train"]["attempts"]
    assert [attempt["resumed_from"] for attempt in attempts] == [None, 2, 1]
    assert reads_by_process()[head] <= 1  # one byte, to see that the storage works
    assert json.loads((project.dir / "stages/train/manifests/step-2.json").read_text())["format"] == 2


@given(st.lists(st.integers(0, 100), min_size=1, max_size=30), st.integers(1, 6))
def test_each_part_goes_to_one_host_and_the_shares_are_even(lengths, count):
    parts = [FilePart(f"file-{number}", 0, length) for number, length in enumerate(lengths)]
    shares = share_out(parts, [f"n{number}" for number in range(count)])
    assert sorted(part for share in shares.values() for part in share) == sorted(parts)
    largest = max(sum(part.length for part in share) for share in shares.values())
    assert largest <= (sum(lengths) + len(lengths)) / count + max(lengths)


def test_committed_checkpoints_cost_no_calls(tmp_path, monkeypatch):
    state = State(RunDir.create(tmp_path, "c"))
    state.write_plan({"a": StageVersion(stage=Stage(name="a"), origin="file", folder=".", workdir=".")})
    run = StageRun(state, state.plans.stages["a"])
    lease = newest_lease(state.run.leases("a")).take_next(1, "1")
    committer = CheckpointCommitter(run, lease, Verifier(checksums.LOCAL_HASHER), {})

    def idle_calls_after_saving(steps):
        for step in steps:
            for name in ("a.distcp", "metadata.json"):
                (run.checkpoint_folder / f"iter_{step:07d}").mkdir(parents=True, exist_ok=True)
                (run.checkpoint_folder / f"iter_{step:07d}" / name).write_text("{}")
        committer.commit_new(ranks_stopped=True)
        calls = []
        with monkeypatch.context() as patch:
            for name in ("stat", "scandir", "listdir"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *a, real=real, **k: (calls.append(a[0]), real(*a, **k))[1])
            committer.commit_new(ranks_stopped=False)
        return len(run.generation.checkpoints), calls

    assert idle_calls_after_saving([1, 2]) == (2, [run.checkpoint_folder])
    assert idle_calls_after_saving(range(3, 31)) == (30, [run.checkpoint_folder])
