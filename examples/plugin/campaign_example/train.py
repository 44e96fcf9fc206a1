"""A stand-in for a trainer, with a checkpoint layout and a log format of its own."""

import json
import os
import sys
import time
from pathlib import Path


def run(steps: int, save_every: int = 10) -> None:
    """Every rank is called with the stage's `with`. Only rank 0 writes."""
    writes = os.environ["RANK"] == "0"
    state = {"step": 0, "sum": 0}
    if resume := os.environ["CAMPAIGN_RESUME"]:
        state = json.loads(Path(resume, "state.json").read_text())
    for step in range(state["step"] + 1, steps + 1):
        time.sleep(0.05)
        state = {"step": step, "sum": state["sum"] + step}
        stopping = os.path.exists(os.environ["CAMPAIGN_STOP_FILE"])
        if writes:
            print(f"tick {step}/{steps} cost {1 + 1 / step:.4f}", flush=True)
            if stopping or step % save_every == 0:
                _save(state)
        if stopping:
            sys.exit(75)  # saved, and not finished
    if writes:
        Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(state))


def _save(state: dict[str, int]) -> None:
    folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"snap_{state['step']:06}")
    folder.mkdir(exist_ok=True)
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "DONE").touch()
