"""Fits y = 3x by gradient descent. It needs only the standard library."""

import json
import os
import random
import sys
import time
from pathlib import Path

STEPS = 100
state = {"step": 0, "weight": 0.0}
if resume := os.environ["CAMPAIGN_RESUME"]:
    state = json.loads(Path(resume, "state.json").read_text())

while state["step"] < STEPS:
    state["step"] += 1
    x = random.Random(state["step"]).uniform(1, 2)
    error = (state["weight"] - 3) * x
    state["weight"] -= 0.02 * error * x
    time.sleep(0.03)  # stands for real work
    print(f"step: {state['step']}/{STEPS}  loss: {error**2:.6f}")

    stop = os.path.exists(os.environ["CAMPAIGN_STOP_FILE"])
    if stop or state["step"] % 10 == 0:
        folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{state['step']}")
        folder.mkdir(exist_ok=True)
        (folder / "state.json").write_text(json.dumps(state))
        (folder / ".complete").touch()  # last: it vouches for the rest
    if stop:
        sys.exit(75)  # not finished: go on

Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(state))
