"""Logs one unbroken curve to W&B and to TensorBoard, however often it is restarted."""

import json
import os
import time
from pathlib import Path

import wandb
from torch.utils.tensorboard import SummaryWriter

STEPS = 60
run_id, home = os.environ["CAMPAIGN_RUN_ID"], Path(os.environ["CAMPAIGN_DIR"])
state = {"step": 0, "weight": 0.0}
if resume := os.environ["CAMPAIGN_RESUME"]:
    state = json.loads(Path(resume, "state.json").read_text())

# purge_step hides what the last attempt logged after the checkpoint.
board = SummaryWriter(home / "tensorboard" / run_id, purge_step=state["step"] + 1)
run = wandb.init(project="tracking", group=os.environ["CAMPAIGN_STAGE"], id=run_id, resume="allow", dir=home)
# W&B's own step cannot go back to the checkpoint, so ours is the x axis.
run.define_metric("loss", step_metric="step")

while state["step"] < STEPS:
    state["step"] += 1
    state["weight"] += 0.05 * (3 - state["weight"])
    step, loss = state["step"], (3 - state["weight"]) ** 2
    time.sleep(0.1)  # stands for real work
    print(f"step: {step}/{STEPS}  loss: {loss:.6f}")
    board.add_scalar("loss", loss, step)
    run.log({"step": step, "loss": loss})

    if step % 10 == 0:
        board.flush()  # no later attempt will log these steps again
        folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}")
        folder.mkdir(exist_ok=True)
        (folder / "state.json").write_text(json.dumps(state))
        (folder / ".complete").touch()

board.close()
run.finish()
Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(state))
