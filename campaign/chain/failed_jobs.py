"""Finds the jobs that count against a stage's retry limits, and why each has ended."""

import logging
from collections.abc import Sequence

from campaign.chain.budget import is_cut
from campaign.chain.job_status import JobStates
from campaign.journal.slots import JobSlot
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.job_exit import BLAMELESS
from campaign.policy.retry_limits import NoProgressJob, no_progress_job
from campaign_providers.jobs import JobInfo

log = logging.getLogger(__name__)


def jobs_without_progress(
    state: State, version: StageVersion, slots: Sequence[JobSlot], jobs: JobStates
) -> list[NoProgressJob]:
    """Those of the chain that have ended since its last progress, and since a person last continued it."""
    name = version.stage.name
    since, continued = (
        state.history.generation(version).progress_slot,
        state.commands.number("continue", name),
    )
    without_progress = []
    for slot in slots[since:]:
        info = jobs[name, slot.number]
        left = state.history.stage(name).job_exits.get(slot.number)
        kind = left.kind if left else None
        if (
            slot.intent["generation"] == version.generation
            and {**slot.intent, **(slot.outcome_record or {})}["order"] >= continued
            and (slot.outcome == "lost" or (slot.outcome == "started" and (left or info.state == "ended")))
            and kind not in BLAMELESS
            and not (info.ending == "walltime" and is_cut(state, slot))
        ):
            reason = left.reason if left else _exit_reason(state, slot, info)
            without_progress.append(no_progress_job(left, info, reason))
    return without_progress


def _exit_reason(state: State, slot: JobSlot, info: JobInfo) -> str:
    """Why a job that left no word of its own has ended."""
    if reason := (slot.outcome_record or {}).get("reason"):
        return str(reason)
    said = f"job {slot.job} ended ({info.ending or info.reason or 'the scheduler does not say why'})"
    try:
        with open(state.run.scheduler_log(slot.stage, slot.number), "rb") as file:
            file.seek(max(0, file.seek(0, 2) - 300))
            last = file.read().decode(errors="replace").strip().splitlines()[-1]
    except (OSError, IndexError) as error:
        log.debug("Job %s left no output: %r", slot.job, error)
        return f"{said}."
    return f'{said} with "{last}".'
