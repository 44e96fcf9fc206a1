"""Notes since when the scheduler has not answered about a stage's jobs. No one process sees that for long."""

import logging
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import discard, make_folder, read_record, write_record
from campaign.base.errors import CampaignError
from campaign.base.files import names_in
from campaign.base.storage import optional
from campaign.chain.job_status import JobStates
from campaign.journal.layout import RunDir

log = logging.getLogger(__name__)


def note_unanswered(run: RunDir, jobs: JobStates) -> None:
    """Start a note for each stage with an unknown job, and drop those of the others."""
    last_slots = dict(sorted(jobs))
    silent = {stage for (stage, _), job in jobs.items() if job.state == "unknown"}
    with optional("note that the scheduler does not answer"):
        for stage in set(names_in(run.stalls)) - silent:
            discard(_file(run, stage))
        for stage in silent:
            if first_unanswered(run, stage, last_slots[stage]) is None:
                make_folder(run.stalls / stage)
                write_record(_file(run, stage), {"since": clock.now(), "link": last_slots[stage]})


def first_unanswered(run: RunDir, stage: str, last_slot: int) -> float | None:
    """None if there is no note, or if the chain has grown since, which shows that it was answered."""
    try:
        note = read_record(_file(run, stage))
    except (CampaignError, PermissionError) as error:
        log.debug("Passing over the note that the scheduler does not answer: %s", error)
        return None
    return float(note["since"]) if note and note["link"] == last_slot else None


def _file(run: RunDir, stage: str) -> Path:
    return run.stalls / stage / "unanswered.json"
