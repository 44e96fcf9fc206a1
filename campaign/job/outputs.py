"""A stage's outputs: where an attempt creates them, and their commit."""

from pathlib import Path

from campaign.artifacts.manifest import seal_outputs
from campaign.artifacts.types import TYPES
from campaign.base.disk import Record
from campaign.job.context import Post
from campaign.journal.lease import Lease
from campaign.spec.changes import alters_result
from campaign.spec.stage import Stage


def _paths(stage: Stage, lease: Lease) -> dict[str, Path]:
    return {name: lease.staging / "outputs" / output.name for name, output in stage.outputs.items()}


def staged_outputs(stage: Stage, lease: Lease) -> dict[str, Path]:
    (lease.staging / "outputs").mkdir(exist_ok=True)
    return _paths(stage, lease)


def missing_output(stage: Stage, lease: Lease) -> str | None:
    for name, path in _paths(stage, lease).items():
        if flaw := TYPES[stage.outputs[name].type](path).flaw():
            return f"its output {name} {flaw}"
    return None


def commit_outputs(post: Post, step: int | None, provenance: Record) -> bool:
    """All of them appear by one rename, which fails if a later job has taken the lease.

    False if they come from a version of the stage that an update has replaced.
    """
    stage, lease = post.declared.stage, post.lease
    outputs = {
        name: TYPES[stage.outputs[name].type](path, stage.name, step)
        for name, path in _paths(stage, lease).items()
    }
    lease.check()
    seal_outputs(outputs, lease.staging / "sealed", provenance)
    post.state.refresh_orders()
    latest = post.state.declared_as(stage.name, post.declared.generation)
    if alters_result(stage, latest.stage):
        return False
    lease.commit(lease.staging / "sealed", post.state.run.outputs(stage.name, post.declared.generation))
    post.record(
        "done",
        outputs={name: str(output.path) for name, output in post.state.outputs_of(post.declared).items()},
    )
    return True
