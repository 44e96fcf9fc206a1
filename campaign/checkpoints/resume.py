"""Gets the checkpoint folder ready for an attempt. `policy/resume.py` chooses the checkpoint."""

import logging
from pathlib import Path

from campaign.artifacts.manifest import read_manifest
from campaign.base.errors import CampaignError
from campaign.base.storage_check import await_storage
from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.retention import finish_pruning, set_aside
from campaign.checkpoints.rollback import carry_out_rollback
from campaign.checkpoints.truncation import visible_damage
from campaign.checkpoints.verification import Verifier
from campaign.journal.lease import Lease
from campaign.journal.losses import has_saved_before
from campaign.policy.resume import ResumeChoice, SavedStep, choose_checkpoint

log = logging.getLogger(__name__)


class NothingToResume(CampaignError):
    """The stage has saved before and no checkpoint will do, so a person has to decide."""


def put_aside(run: StageRun, lease: Lease, step: int, path: Path, why: str) -> None:
    lease.check()
    place = set_aside(run, step, path, why)
    log.warning("Set %s aside, because %s. It now lies in %s.", path.name, why, place)


def prepare_resume(
    run: StageRun, lease: Lease, committer: CheckpointCommitter, verifier: Verifier
) -> FoundCheckpoint | None:
    """Set aside what is torn, damaged or rolled back, and return the checkpoint to resume from, if any."""
    folder = run.checkpoint_folder
    finish_pruning(run)
    has_saved = has_saved_before(run.state, run.version)
    if run.version.generation > 1 and run.stage.checkpoints.path and not (run.attempts or has_saved):
        for old in layouts.scan(folder, run.stage.checkpoints.layout):  # a rerun shares the folder
            put_aside(run, lease, old.step, old.path, "it belongs to an earlier run of this stage")
            layouts.point_at_nothing(old)
    carry_out_rollback(run, lease)
    choice, judged = _choose(run, committer, verifier)
    if choice.set_aside or choice.refusal:
        # Nothing is moved on one reading. It has to hold again, after the storage is shown to work.
        await_storage(folder)
        committer.examine_again()
        choice, judged = _choose(run, committer, verifier)
    if (
        has_saved
        and choice.resume is None
        and run.generation.highest is None
        and not run.generation.rollbacks
    ):
        choice = ResumeChoice(
            refusal=choice.refusal or "Its manifests show that it has saved, but nothing is left"
        )
    if choice.refusal:
        raise NothingToResume(
            f"{choice.refusal}, and it will not start from step 0 unasked: {_remedy(run, judged)}."
        )
    for save, why in choice.set_aside:
        if save.name in judged:
            put_aside(run, lease, save.step, folder / save.name, why)
            if choice.resume is None:
                layouts.point_at_nothing(judged[save.name])
    if choice.resume is None:
        return None
    resume = judged[choice.resume.name]
    layouts.point_at(resume)
    if resume.step in run.generation.adopted:
        count = len(run.generation.adopted & run.generation.checkpoints.keys())
        log.info("Adopting the %d in %s that this stage did not write. They are never pruned.", count, folder)
    return resume


def _choose(
    run: StageRun, committer: CheckpointCommitter, verifier: Verifier
) -> tuple[ResumeChoice, dict[str, FoundCheckpoint]]:
    """The choice, and the checkpoints that were looked into for it, by their paths in the folder."""
    folder, scan = run.checkpoint_folder, committer.commit_new(ranks_stopped=True)
    committed = run.generation.checkpoints
    judged = {each.path.relative_to(folder).as_posix(): each for each in scan.others}
    steps = {name: each.step for name, each in judged.items()}
    steps |= {committed[each.step]: each.step for each in scan.committed if each.step in committed}
    saves = sorted(SavedStep(step, name, committed.get(step) == name) for name, step in steps.items())

    def flaw_of(save: SavedStep) -> str | None:
        if not save.committed:
            return committer.rejection_reason(judged[save.name])
        found = layouts.judge_committed(folder / save.name, save.step, run.stage.checkpoints.layout)
        if found is None:
            judged.pop(save.name, None)
            return "it was deleted"
        judged[save.name] = found
        manifest = read_manifest(run.manifest_file(save.step))
        if manifest is None:
            log.warning("The manifest of %s is lost, so its checksums cannot be compared.", save.name)
            return found.flaw or visible_damage(found.path, None)
        return found.flaw or verifier.damage(found.path, manifest["files"])

    return choose_checkpoint(saves, flaw_of, run.generation, has_run=bool(run.attempts)), judged


def _remedy(run: StageRun, judged: dict[str, FoundCheckpoint]) -> str:
    unmarked = any(each.layout == layouts.MARKER and each.flaw for each in judged.values())
    first = f"restore one into {run.checkpoint_folder}"
    if unmarked and run.generation.highest is None:
        first = f"have the trainer write `.complete` last in each folder of {run.checkpoint_folder}"
    return f"{first}, or pass `--rerun {run.name}` to start afresh"
