"""Runs a recipe the way a job does."""

import json
import pkgutil
import re
from pathlib import Path

from safetensors.torch import load_file

from campaign_recipes import catalog
from campaign_recipes.model import build
from tests.train.ranks import Job


def call(recipe, arguments):
    """Shards each layer by itself, as for a real model."""
    build.SMALLEST_UNIT = 0
    call_as_it_is(recipe, arguments)


def call_as_it_is(recipe, arguments):
    pkgutil.resolve_name(getattr(catalog, recipe.upper()).function)(**arguments)


class Stage:
    def __init__(self, folder, recipe, *, model=None, data=None, inputs=(), **arguments):
        self.folder, self.recipe, self.arguments = Path(folder), recipe, arguments
        self.checkpoints = self.folder / "checkpoints"
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        self.inputs = {"CAMPAIGN_INPUT_MODEL": model or "", "CAMPAIGN_INPUT_DATA": data or ""}
        self.inputs |= {f"CAMPAIGN_INPUT_{name.upper()}": path for name, path in dict(inputs).items()}
        self.attempts = 0

    def start(self, ranks=1, function=call):
        self.attempts += 1
        staging = self.folder / f"attempt-{self.attempts}"
        staging.mkdir()
        self.output = staging / "output"
        saved = sorted(self.checkpoints.glob("step-*"), key=lambda path: int(path.name[5:]))
        env = self.inputs | {
            "CAMPAIGN_CHECKPOINTS": self.checkpoints,
            "CAMPAIGN_RESUME": saved[-1] if saved else "",
            "CAMPAIGN_STAGING": staging,
            "CAMPAIGN_STOP_FILE": staging / "stop",
            "CAMPAIGN_OUTPUT_HF": self.output,
            "CAMPAIGN_OUTPUT_METRICS": self.output,
        }
        self.job = Job(ranks, function, self.recipe, self.arguments, env=env)
        return self.job

    def run(self, ranks=1, function=call):
        self.start(ranks, function).results()
        return self

    def series(self, name="loss"):
        return [
            float(value) for value in re.findall(rf"^step: .* {name}: (\S+)", self.job.log(), re.MULTILINE)
        ]

    def validations(self, name="loss"):
        found = re.findall(
            rf"^validation after step (\d+).* validation_{name}: (\S+)", self.job.log(), re.MULTILINE
        )
        return {int(step): float(value) for step, value in found}

    def weights(self):
        return load_file(self.output / "model.safetensors")

    def metrics(self):
        return json.loads(self.output.read_text())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def noisy_reward(completion):
    """Tells samples apart even when the model knows nothing."""
    return sum(map(ord, completion)) % 7
