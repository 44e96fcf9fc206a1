"""Under a real job, the mirror undoes no rollback and no retry limit."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.torch]

LOOP = """
import json, os, signal, sys, torch
from torch.distributed.fsdp import fully_shard
from campaign.train import Checkpointer, Guard, setup

rank, attempt = setup("cpu").rank, os.environ["CAMPAIGN_ATTEMPT"]
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
guard, faults = Guard(model), json.loads(os.environ["FAULTS"])
with Checkpointer(model, optimizer, every_steps=int(sys.argv[1])) as checkpointer:
    for step in checkpointer.steps(12):
        checkpointer.wait()  # for the last step's snapshot
        torch.distributed.barrier()  # and for the other rank's
        guard.begin(step)
        fault = faults.get(f"{attempt} {step}")
        if fault == "kill" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        guard.report(step, loss * float("nan") if fault == "nan" else loss)
        optimizer.step()
        optimizer.zero_grad()
"""


def run(project, faults, save_every, code=0, **keys):
    (project.folder / "loop.py").write_text(LOOP)
    env = {"CAMPAIGN_MIRROR_SECONDS": "1e-9", "FAULTS": json.dumps(faults)}
    stage = {"command": f"python loop.py {save_every}", "nodes": 2, "env": env, "restart": "warm"}
    stage["preload"] = ["torch._dynamo", "torch.distributed.fsdp"]
    project.write({"train": stage | {"checkpoints": {"on_failure": True}} | keys})
    attempts = project.run(code=code)["stages"]["train"]["attempts"]
    return [attempt["resumed_from"] for attempt in attempts], project.cli("logs", "train").stdout


def test_a_rollback_goes_back_to_the_checkpoint(project):
    resumed, log = run(project, {"1 4": "kill", "2 8": "nan"}, save_every=5)
    assert resumed == [None, 3, 5], log
    assert "The mirror is not resumed from, because the stage was rolled back." in log
    (losses,) = json.loads(next(project.dir.rglob("guard.json")).read_text())["memory"]["losses"].values()
    assert losses["history"]["first_step"] == 1  # the guard has kept what came before the snapshot


def test_a_stage_that_dies_every_few_steps_runs_out_of_attempts(project):
    faults = {"1 3": "kill", "2 5": "kill", "3 7": "kill"}
    resumed, log = run(project, faults, save_every=5, code=1, limits={"attempts": 3})
    assert resumed == [None, 2, 4], log
    assert "3 attempts in a row made no progress" in log
