"""Gets the checkpoint folder ready for an attempt. `policy/resume.py` chooses the checkpoint."""

import logging
from dataclasses import replace

from campaign.artifacts.manifest import read_manifest
from campaign.base.disk import make_folder
from campaign.base.errors import CampaignError
from campaign.base.files import exists, status_of
from campaign.base.storage_check import await_storage
from campaign.chain.stage_run import StageRun
from campaign.checkpoints import layouts
from campaign.checkpoints.committer import CheckpointCommitter
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.checkpoints.linked_saves import script_layout
from campaign.checkpoints.overwritten import Copier
from campaign.checkpoints.pointers import point_at, point_at_nothing, replace_aliases
from campaign.checkpoints.retention import finish_pruning
from campaign.checkpoints.rollback import carry_out_rollback
from campaign.checkpoints.series import is_ordered
from campaign.checkpoints.set_aside import put_aside
from campaign.checkpoints.truncation import visible_damage
from campaign.checkpoints.verification import Verifier
from campaign.journal.lease import Lease
from campaign.journal.losses import has_saved_before
from campaign.journal.state import State
from campaign.policy.resume import ResumeChoice, SavedStep, choose_checkpoint

_EARLIER_RUN = "it belongs to an earlier run of this stage"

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
                put_aside(run, lease, old, _EARLIER_RUN)
                point_at_nothing(old)
        if committer.copier:
            committer.copier.copies.put_back(lease, None, _EARLIER_RUN)
    carry_out_rollback(run, lease)
    choice, judged = _choose(run, committer, verifier)
    if _set_unreadable_ordered_saves_aside(run, lease, committer):
        choice, judged = _choose(run, committer, verifier)
    if choice.set_aside or choice.refusal or (committer.copier and committer.copier.flaw):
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
            put_aside(run, lease, judged[save.name], why)
            if choice.resume is None:
                point_at_nothing(judged[save.name])
    resume = judged[choice.resume.name] if choice.resume else None
    if committer.copier:
        _prepare_original(run, lease, committer.copier, resume, verifier)
    if resume is None:
        return None
    point_at(resume)
    if choice.set_aside:
        replace_aliases(run, list(judged.values()), resume, "it may be of a checkpoint that was set aside")
    if resume.step in run.generation.adopted:
        count = len(run.generation.adopted & run.generation.checkpoints.keys())
        what = "the checkpoint" if count == 1 else f"the {count} checkpoints"
        log.info("Adopting %s in %s that this stage did not write. Those are never pruned.", what, folder)
    return resume


def _set_unreadable_ordered_saves_aside(run: StageRun, lease: Lease, committer: CheckpointCommitter) -> bool:
    """A script that turns out to keep checkpoints of another kind has to be handed those."""
    steps = [step for step, name in run.generation.checkpoints.items() if is_ordered(name)]
    layout = script_layout(run) if steps else None
    if layout is None or len(steps) == len(run.generation.checkpoints):
        return False
    found = filter(None, [committer.scanner.judge_committed(step) for step in steps])
    unreadable = [each for each in found if each.layout != layout]
    for each in unreadable:
        put_aside(run, lease, each, "the script keeps checkpoints of another kind")
    return bool(unreadable)


def _prepare_original(
    run: StageRun, lease: Lease, copier: Copier, resume: FoundCheckpoint | None, verifier: Verifier
) -> None:
    """Make the checkpoint that the trainer overwrites equal the copy that was chosen."""
    if copier.no_space:
        raise NothingToResume(f"{copier.no_space}: free some, and run it again. Nothing was moved.")
    if resume is None and copier.flaw and not run.attempts:
        raise NothingToResume(
            f"{run.stage.checkpoints.pattern} cannot be trusted ({copier.flaw}), and it will not start from "
            f"step 0 unasked: mend or delete it in {run.checkpoint_folder}."
        )
    if resume.copy_of if resume else not run.generation.unrecognised or run.generation.only_strays:
        why = copier.flaw or "it is not the checkpoint to resume from"
        copier.copies.put_back(lease, resume.step if resume else None, why, verifier.hasher)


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
        found = committer.scanner.judge_committed(save.step)
        if found is None:
            judged.pop(save.name, None)
            return "it was deleted"
        judged[save.name] = found
        if found.model_only:
            return "it holds only the model, so training cannot go on from it"
        manifest = read_manifest(run.manifest_file(save.step))
        if manifest is None:
            log.warning("The manifest of %s is lost, so its checksums cannot be compared.", save.name)
            return found.flaw or visible_damage(found.path, None)
        return found.flaw or verifier.damage(found.path, manifest)

    # Only from its steps can we tell whether a trainer has resumed by itself.
    left_to_trainer = (
        bool(run.generation.unrecognised and not run.generation.only_strays)
        and all(each.flaw for each in scan.others)
        and bool(committer.steps.all() or any(old.step is not None for old in run.attempts))
    )
    return choose_checkpoint(saves, flaw_of, run.generation, bool(run.attempts), left_to_trainer), judged


def _remedy(run: StageRun, judged: dict[str, FoundCheckpoint]) -> str:
    unmarked = any(each.layout == layouts.MARKER and each.flaw for each in judged.values())
    first = f"restore one into {run.checkpoint_folder}"
    if unmarked and run.generation.highest is None:
        first = (
            f"have the trainer write `.complete` last in each folder of {run.checkpoint_folder}, "
            "name the file that it does write last with checkpoints.marker, "
            "declare its saves with checkpoints.pattern"
        )
    aside = ", which sets what is there aside" if run.stage.checkpoints.path else ""
    return f"{first}, or pass `--rerun {run.name}` to start afresh{aside}"
