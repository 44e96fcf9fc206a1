"""Gets the checkpoint folder ready for an attempt. `policy/resume.py` chooses the checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path

from campaign.artifacts.manifest import read_manifest
from campaign.base.disk import make_folder, rename
from campaign.base.errors import CampaignError
from campaign.base.files import exists, status_of
from campaign.base.storage_check import await_storage
from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.retention import finish_pruning, set_aside
from campaign.checkpoints.rollback import carry_out_rollback, replace_aliases
from campaign.checkpoints.truncation import visible_damage
from campaign.checkpoints.verification import Verifier
from campaign.journal.lease import Lease
from campaign.journal.losses import has_saved_before
from campaign.journal.state import State
from campaign.policy.resume import ResumeChoice, SavedStep, choose_checkpoint

log = logging.getLogger(__name__)


class NothingToResume(CampaignError):
    """The stage has saved before and no checkpoint will do, so a person has to decide."""


def make_checkpoint_folder(run: StageRun) -> None:
    """One that has held checkpoints and is gone may only be unmounted, so it is not made again."""
    if run.generation.checkpoints and not exists(run.checkpoint_folder):
        raise NothingToResume(
            f"No checkpoint is left to resume from, as {run.checkpoint_folder} is gone, and it will not "
            f"start from step 0 unasked: restore the folder, or pass `--rerun {run.name}` to start afresh."
        )
    make_folder(run.checkpoint_folder)


def put_aside(run: StageRun, lease: Lease, step: int, path: Path, why: str, proven: bool = True) -> None:
    lease.check()
    place = set_aside(run, step, path, why, proven)
    log.warning("Set %s aside, because %s. It now lies in %s.", path.name, why, place)


def put_back(run: StageRun, lease: Lease) -> None:
    """Return what was last set aside only because it would not load, as an older one does not either."""
    for last in run.generation.set_aside[-1:]:
        if (
            last.unproven
            and last.place
            and exists(run.dir.path / last.place)
            and last.step > max(run.generation.checkpoints, default=0)
        ):
            lease.check()
            rename(run.dir.path / last.place, run.checkpoint_folder / last.unproven)
            log.warning("Put %s back, since an older checkpoint does not load either.", last.unproven)


def prepare_resume(
    run: StageRun, lease: Lease, committer: CheckpointCommitter, verifier: Verifier
) -> FoundCheckpoint | None:
    """Set aside what is torn, damaged or rolled back, and return the checkpoint to resume from, if any."""
    folder = run.checkpoint_folder
    finish_pruning(run)
    has_saved = has_saved_before(run.state, run.version)
    if run.version.generation > 1 and run.stage.checkpoints.path and not (run.attempts or has_saved):
        while found := committer.scanner.everything():  # a copy of the best one would take their place
            for old in found:
                put_aside(run, lease, old.step, old.path, "it belongs to an earlier run of this stage")
                layouts.point_at_nothing(old)
    carry_out_rollback(run, lease)
    choice, judged = _choose(run, committer, verifier)
    if choice.set_aside or choice.refusal:
        # Nothing is moved on one reading. It has to hold again, after the storage is shown to work.
        await_storage(folder)
        committer.examine_again()
        choice, judged = _choose(run, committer, verifier)
    resume_step = choice.resume.step if choice.resume else -1
    for unchecked in (each for each in judged.values() if each.path in committer.unchecked):
        if unchecked.step > resume_step:
            raise NothingToResume(
                f"{committer.unchecked[unchecked.path]} Mend `guard.check`; nothing was moved."
            )
    if choice.resume is None and not choice.refusal and not run.generation.rollbacks:
        choice = replace(choice, refusal=_sign_of_earlier_saves(run, committer, has_saved))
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
    if choice.set_aside:
        replace_aliases(run, list(judged.values()), resume, "it may be of a checkpoint that was set aside")
    if resume.step in run.generation.adopted:
        count = len(run.generation.adopted & run.generation.checkpoints.keys())
        log.info("Adopting the %d in %s that this stage did not write. They are never pruned.", count, folder)
    return resume


def _sign_of_earlier_saves(run: StageRun, committer: CheckpointCommitter, has_manifests: bool) -> str | None:
    """For a stage with no checkpoint in its journal or its folder."""
    if has_manifests:
        return "Its manifests show that it has saved, but nothing is left"
    for folder, other in committer.scanner.foreign.items():
        status = status_of(folder)
        changed = status and any(
            old.started <= status.st_mtime <= (old.ended or 0) for old in run.attempts[-1:]
        )
        if changed and not State(other.run).status(other.stage).can_go_on:
            return f"It seems to save in {folder}, which {other.stage} of {other.run.path} has claimed"
    return None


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
