"""Tending a campaign's transfers. Globus does the moving, so no job runs and no process waits for it."""

import functools
from collections import defaultdict

from campaign.base.errors import CampaignError
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State


def tend_transfers(state: State) -> list[str]:
    """Start what is missing, look at what is under way, and commit what has arrived.

    Returns lines for the user. News comes once, and a trouble at every call for as long as it lasts.
    """
    state.refresh()
    awaited = _awaited(state)
    if not awaited and not (state.run.path / "transfers" / "out").exists():
        return []

    from campaign.remote.fetching import Fetch
    from campaign.remote.sending import tend_send, unfinished_sends
    from campaign.remote.trips import connect

    mover = functools.cache(connect)
    lines = [line for where, readers in awaited.items() for line in Fetch(state, where, readers).tend(mover)]
    for trip in unfinished_sends(state):
        try:
            lines += tend_send(state, trip, mover())
        except CampaignError as error:
            lines.append(f"{trip.intent['artifact']} has to wait: {error}.")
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
