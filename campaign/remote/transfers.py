"""Advances a campaign's transfers by one step. Globus copies the data, so no job or process waits for it."""

import functools
from collections import defaultdict

from campaign.base.errors import CampaignError
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State


def advance_transfers(state: State) -> list[str]:
    """Start what is missing, look at what is under way, and commit what has arrived.

    Returns lines for the user. News comes once, and a problem at every call for as long as it lasts.
    """
    state.refresh()
    awaited = _awaited(state)
    if not awaited and not (state.run.path / "transfers" / "out").exists():
        return []

    from campaign.remote.fetching import InputFetch
    from campaign.remote.sending import advance_send, unfinished_sends
    from campaign.remote.transfer_attempts import connect

    globus = functools.cache(connect)
    lines = [
        line
        for where, readers in awaited.items()
        for line in InputFetch(state, where, readers).advance(globus)
    ]
    for attempt in unfinished_sends(state):
        try:
            lines += advance_send(state, attempt, globus())
        except CampaignError as error:
            lines.append(f"{attempt.intent['artifact']} has to wait: {error}.")
    state.refresh()
    return lines


def _awaited(state: State) -> dict[str, list[StageVersion]]:
    """The locations that have not arrived, each with the stages that wait for it."""
    readers: defaultdict[str, list[StageVersion]] = defaultdict(list)
    for name, version in state.plans.stages.items():
        locations = [s.location or "" for s in version.stage.inputs.values() if s.kind == "globus"]
        for location in dict.fromkeys(locations):
            if state.status(name).state == "transferring" and not state.run.arrival(location).exists():
                readers[location].append(version)
    return readers
