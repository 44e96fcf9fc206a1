"""Describes each of a user's campaigns in one record, for `campaign list`."""

import logging
from concurrent.futures import ThreadPoolExecutor

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.journal.index import IndexEntry, read_index, remove_from_index
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.report.status import current_status
from campaign_providers.jobs import SchedulerError
from campaign_providers.registry import PluginError

MOST_AT_ONCE = 8  # so that a scheduler that does not answer is waited for once, not once for each campaign

log = logging.getLogger(__name__)


def list_campaigns(forget_missing: bool = False) -> Record:
    """One campaign that cannot be read does not hide the others. None of them is written to."""
    entries, problems = read_index()
    entries.sort(key=lambda entry: (entry.name, entry.directory))
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        rows = list(pool.map(_describe, entries))
    found = {entry.id for entry, row in zip(entries, rows, strict=True) if row["state"] != "missing"}
    shown = []
    for entry, row in zip(entries, rows, strict=True):
        if row["state"] == "missing" and forget_missing:
            remove_from_index(entry)
        elif row["state"] != "missing" or entry.id not in found:  # or it was moved, and is listed there
            shown.append(row)
    return {"campaigns": shown, "warnings": problems}


def _describe(entry: IndexEntry) -> Record:
    row: Record = {
        "name": entry.name,
        "dir": str(entry.directory),
        "state": "missing",
        "reason": "It was moved or deleted, or its file system is not mounted here.",
        "attention": [],
        "stage": None,
        "step": None,
        "total_steps": None,
        "node_hours": {"spent": None, "budget": None},
    }
    try:
        if not is_run_directory(entry.directory):
            return row
        state = State(RunDir(entry.directory))
        state.plans.require_whole()
        status = current_status(state)
    except (CampaignError, OSError, PluginError, SchedulerError, ValueError, KeyError) as error:
        log.debug("Cannot read the campaign in %s.", entry.directory, exc_info=True)
        return row | {"state": "unreadable", "reason": str(error)}
    row |= {key: status[key] for key in ("name", "state", "attention", "node_hours")} | {"reason": ""}
    if name := _current_stage(status["stages"]):
        row |= {"stage": name, **{key: status["stages"][name][key] for key in ("step", "total_steps")}}
    return row


def _current_stage(stages: dict[str, Record]) -> str | None:
    """The first that runs, else the first that is not done, else the last."""
    running = [name for name, stage in stages.items() if stage["state"] == "running"]
    unfinished = [name for name, stage in stages.items() if stage["state"] != "done"]
    return next(iter([*running, *unfinished, *reversed(stages)]), None)
