"""Choosing the checkpoint that an attempt resumes from."""

import logging

from campaign.artifacts.checksums import OWN_SUMS, find_damage
from campaign.base.disk import read_record
from campaign.base.errors import CampaignError
from campaign.checkpoints import layouts
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.retention import set_aside
from campaign.checkpoints.rollback import carry_out_rollback
from campaign.job.committer import CheckpointCommitter
from campaign.job.context import Post

log = logging.getLogger(__name__)

# Our own checkpointer verifies as it loads, spread over the ranks, so the head need not read a large one.
LARGEST_SELF_VERIFYING_READ = 2 << 30


class NothingToResume(CampaignError):
    pass


def put_aside(post: Post, checkpoint: FoundCheckpoint, why: str) -> None:
    post.lease.check()
    place = set_aside(post.state, post.declared, checkpoint.step, checkpoint.path, why)
    log.info(f"Set {checkpoint.path.name} aside, because {why}. It now lies in {place}.")


def resume_point(post: Post, keeper: CheckpointCommitter) -> FoundCheckpoint | None:
    """Set aside what is torn, damaged or rolled back, and return the newest checkpoint that is whole."""
    declared, generation = post.declared, post.state.generation(post.declared)
    afresh = f"pass `--rerun {declared.stage.name}` to start afresh"
    if declared.generation > 1 and declared.stage.checkpoints.path and not post.state.attempts(declared):
        for checkpoint in keeper.scan():  # a rerun shares a folder that the user named
            put_aside(post, checkpoint, "it belongs to an earlier run of this stage")
            layouts.point_at_nothing(checkpoint)
    carry_out_rollback(post.state, declared, post.lease, log.info)
    found = keeper.sweep(quiet=True)
    # A lone one may be a first save that was cut short, unless it was there before any attempt.
    maybe_torn = len(found) == 1 and post.state.attempts(declared) and not generation.unrecognised
    if generation.highest is None and found and not maybe_torn:
        hint = "have the trainer write `.complete` last, or " * (
            found[-1].layout == "marker" and bool(found[-1].flaw)
        )
        raise NothingToResume(
            f"No checkpoint in {keeper.folder} can be trusted ({found[-1].path.name}: "
            f"{keeper.objection(found[-1])}), so it would start from step 0: {hint}{afresh}."
        )
    for checkpoint in reversed(found):
        trusted = keeper.is_trusted(checkpoint)
        if objection := keeper.objection(checkpoint) or (trusted and _damage(post, checkpoint)):
            put_aside(post, checkpoint, objection)
        elif trusted:
            layouts.point_at(checkpoint)
            return checkpoint
    if generation.highest is not None and generation.lost:
        step, why = max(generation.lost.items())
        raise NothingToResume(
            f"No checkpoint is left to resume from (step {step}: {why}), and it will not start from step 0 "
            f"unasked: restore one into {keeper.folder}, or {afresh}."
        )
    for checkpoint in found[-1:]:
        layouts.point_at_nothing(checkpoint)
    return None


def _damage(post: Post, checkpoint: FoundCheckpoint) -> str | None:
    declared = post.declared
    path = post.state.run.checkpoint_manifest(declared.stage.name, declared.generation, checkpoint.step)
    sums = (read_record(path) or {"files": {}})["files"]
    large = sum(entry["size"] for entry in sums.values()) > LARGEST_SELF_VERIFYING_READ
    return find_damage(checkpoint.path, sums, read=not (large and OWN_SUMS in sums))
