"""Where a stage's inputs lie, and whether they are what was committed."""

from pathlib import Path

from campaign.artifacts.checksums import Hasher, find_damage, total_size
from campaign.artifacts.lineage import input_lineage
from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.base.files import exists
from campaign.base.storage import retrying
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import hold_checkpoint
from campaign.journal.catalog import find_manifest
from campaign.plan.hub_inputs import commit_of
from campaign.spec.changes import describe_input
from campaign.spec.recipe import lora_refusal

LARGEST_READ = 64 << 30  # past this many bytes, only the sizes of an input's files are checked


class InputUnusable(CampaignError):
    """An input is missing or has changed, which no retry mends."""


def input_paths(run: StageRun, hasher: Hasher) -> dict[str, Path]:
    stages, paths = run.state.plans.stages, {}
    for name, source in run.stage.inputs.items():
        if source.kind == "output":
            outputs = run.dir.committed_outputs(stages[source.stage or ""])
            if source.output not in outputs:
                raise InputUnusable(f"{source.stage} has committed no output {source.output}.")
            paths[name] = outputs[source.output].path
        elif source.kind == "checkpoint":
            paths[name] = hold_checkpoint(
                StageRun(run.state, stages[source.stage or ""]), source.step or 0, hasher
            )
        elif source.kind == "globus":
            paths[name] = run.dir.arrival(source.location or "")
        else:
            paths[name] = Path(run.version.downloads.get(name) or source.location or "")
    return paths


def check_inputs(run: StageRun, paths: dict[str, Path], hasher: Hasher) -> Record:
    """Refuse a missing or changed input. Returns what the stage's artifacts record of their lineage."""
    checked = []
    for name, path in paths.items():
        if not exists(path):
            raise InputUnusable(f"The input {name} is missing: {path}.")
        if refusal := lora_refusal(run.stage.recipe, name, path):
            raise InputUnusable(f"The input {name} will not do: {refusal}.")
        if manifest := retrying(find_manifest)(path, run.state):
            small = total_size(manifest["files"]) <= LARGEST_READ
            if damage := find_damage(path, manifest["files"], read=small, hasher=hasher):
                raise InputUnusable(
                    f"The input {name} has changed since it was committed: {damage} in {path}."
                )
        source = run.stage.inputs[name]
        revision = f" ({commit_of(path)})" if source.kind == "hub" else ""
        checked.append((name, describe_input(source) + revision, manifest))
    return input_lineage(checked)
