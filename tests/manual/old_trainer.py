"""A trainer from before the move: it saves `step-N` folders with no marker, and loads the one it is given."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--save-dir", type=Path)
parser.add_argument("--resume", type=Path)
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

start = json.loads((options.resume / "model.json").read_text())["step"] if options.resume else 0
for step in range(start + 1, options.steps + 1):
    print(f"step {step}/{options.steps} loss {1 / step:.4f}")
    if step % 20 == 0:
        folder = options.save_dir / f"step-{step}"
        folder.mkdir(parents=True)
        for name in ("model.json", "optimizer.json"):
            (folder / name).write_text(json.dumps({"step": step}))
