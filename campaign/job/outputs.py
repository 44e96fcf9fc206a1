"""A stage's outputs: where an attempt creates them, and their commit."""

from pathlib import Path

from campaign.artifacts.checksums import Hasher
from campaign.artifacts.manifest import seal_outputs
from campaign.artifacts.types import TYPES, Artifact, DCPCheckpoint, HFCheckpoint
from campaign.base.disk import Record, make_folder
from campaign.base.permissions import share_with_group
from campaign.chain.environment import output_places
from campaign.chain.stage_run import StageRun
from campaign.journal.lease import Lease
from campaign.spec.changes import alters_result
from campaign.spec.stage import Stage


def outputs_folder(lease: Lease) -> Path:
    return lease.staging / "outputs"


def staged_outputs(stage: Stage, lease: Lease, step: int | None = None) -> dict[str, Artifact]:
    return {
        name: TYPES[output.type](outputs_folder(lease) / output.name, stage.name, step)
        for name, output in stage.outputs.items()
    }


def prepare_outputs(run: StageRun, lease: Lease) -> dict[str, Path]:
    """The paths at which the command is to create them."""
    make_folder(outputs_folder(lease))
    staged = {name: artifact.path for name, artifact in staged_outputs(run.stage, lease).items()}
    return staged | output_places(run.dir, run.version)


def missing_output(stage: Stage, lease: Lease) -> str | None:
    """What is wrong with the first output that is not in place, if one is not."""
    for name, artifact in staged_outputs(stage, lease).items():
        if flaw := artifact.flaw():
            return f"its output {name} {flaw}"
    return None


def commit_outputs(run: StageRun, lease: Lease, step: int | None, provenance: Record, hasher: Hasher) -> bool:
    """All of them appear by one rename, which fails if a later job has taken the lease.

    False if they come from a version of the stage that an update has replaced.
    """
    lease.check()
    outputs = staged_outputs(run.stage, lease, step)
    for artifact in outputs.values():
        if isinstance(artifact, DCPCheckpoint | HFCheckpoint):  # other private outputs may be meant so
            share_with_group(artifact.path, run.dir.umask)
    seal_outputs(outputs, lease.staging / "sealed", provenance, hasher)
    run.state.refresh_commands()
    if alters_result(run.stage, run.state.plans.of_generation(run.name, run.version.generation).stage):
        return False
    lease.commit(lease.staging / "sealed", run.dir.outputs(run.name, run.version.generation))
    return True
