"""A user's trainer. Each step folds its number into a running value, so a wrong resume gives a wrong result.

While the run directory has a file `hold`, it waits at the step `--halfway` until it is asked to leave.
"""

import argparse
import json
import math
import os
import struct
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["CAMPAIGN_ATTEMPT"])
CHECKPOINTS = Path(os.environ["CAMPAIGN_CHECKPOINTS"])


def save(layout, step, value):
    """In the plain layout, or in that of a Hugging Face Trainer with `save_only_model`."""
    folder = CHECKPOINTS / f"{'checkpoint' if layout == 'hf' else 'step'}-{step}"
    folder.mkdir(exist_ok=True)
    (folder / "state.json").write_text(json.dumps({"step": step, "value": value}))
    if layout == "hf":
        header = json.dumps({"value": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}}).encode()
        weights = struct.pack("<Q", len(header)) + header + struct.pack("<d", value)
        (folder / "model.safetensors").write_bytes(weights)
        (folder / "config.json").write_text("{}")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    else:
        (folder / ".complete").touch()


def load():
    """Its own checkpoint, or else the value of its `model` input, or else zero."""
    if resume := os.environ["CAMPAIGN_RESUME"]:
        state = json.loads(Path(resume, "state.json").read_text())
        return state["step"], state["value"]
    if model := os.environ.get("CAMPAIGN_INPUT_MODEL"):
        return 0, json.loads(Path(model, "state.json").read_text())["value"]
    return 0, 0


def hold():
    while Path(os.environ["CAMPAIGN_DIR"], "hold").exists():
        if os.path.exists(os.environ["CAMPAIGN_STOP_FILE"]):
            sys.exit(75)
        time.sleep(0.05)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--halfway", type=int)
    parser.add_argument("--layout", default="marker")
    parser.add_argument("--faults", action="store_true", help="lose a rank, and then the loss")
    options = parser.parse_args()

    first, value = load()
    for step in range(first + 1, options.steps + 1):
        if options.faults and (ATTEMPT, step) == (1, 12):
            time.sleep(1 if RANK == 1 else 600)
            os.abort()
        if options.faults and (ATTEMPT, step) == (2, 22):
            value = math.nan
        value = (value * 31 + step) % 1_000_003
        if RANK == 0:
            print(f"step: {step}  loss: {1 + 1 / step + 0 * value:.4f}", flush=True)
            if step % 5 == 0:
                save(options.layout, step, value)
        time.sleep(0.02)
        if step == options.halfway:
            hold()
    if RANK == 0:
        result = {"from_step": first, "step": options.steps, "value": value}
        Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
