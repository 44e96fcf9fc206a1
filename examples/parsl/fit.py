"""Stands for a trainer: moves one weight towards a slope."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--init", type=Path)
parser.add_argument("--slope", type=float, required=True)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--model", type=Path, required=True)
parser.add_argument("--scores", type=Path, required=True)
given = parser.parse_args()

weight = float(given.init.read_text()) if given.init else 0.0
for step in range(1, given.steps + 1):
    weight -= given.lr * 2 * (weight - given.slope)
    print(f"step: {step}  loss: {(weight - given.slope) ** 2:.6f}")

given.model.write_text(str(weight))
given.scores.write_text(json.dumps({"loss": (weight - given.slope) ** 2}))
