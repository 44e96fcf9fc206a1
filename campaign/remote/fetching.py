"""Bringing one `globus://` input into the run directory."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from campaign.artifacts.manifest import SUFFIX, make_durable, manifest_path
from campaign.base.disk import Numbered, sync
from campaign.base.errors import CampaignError
from campaign.journal.events import StageFailure
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.remote.arrivals import arrival_flaw
from campaign.remote.config import load_config
from campaign.remote.errors import GlobusRefused, Unreachable
from campaign.remote.trips import Trip, item

if TYPE_CHECKING:
    from campaign.remote.mover import Mover

_CHECKPOINT = re.compile(r"(.*/stages/[^/]+)/checkpoints(\.\d+)?/(?:.*\D)?(\d+)\D*")


class Fetch:
    def __init__(self, state: State, location: str, readers: list[StageVersion]) -> None:
        self.state, self.location, self.readers = state, location, readers
        self.url = f"globus://{location}"
        self.arrival = state.run.arrival(location)
        self.trips = Numbered(state.run.path / "transfers" / "in" / self.arrival.parent.name)

    def tend(self, mover: Callable[[], "Mover"]) -> Iterator[str]:
        trip = Trip.latest(self.trips)
        outcome = trip.outcome if trip else None
        if (
            outcome
            and outcome["order"] >= self.state.commands.last
            and outcome["revision"] >= self.state.plans.revision
        ):
            # Nobody has asked for anything since. Whoever saw the failure may have died before saying so.
            yield from self._fail_readers(outcome["failure"])
            return
        under_way = None if outcome else trip
        try:
            under_way = under_way or self._begin(mover(), trip.number + 1 if trip else 1)
            yield from self._look(under_way, mover())
        except CampaignError as error:
            if under_way or isinstance(error, Unreachable):
                yield f"{self.url} has to wait: {error}."
            else:
                yield from self._fail_readers(str(error))

    def _staging(self, number: int) -> Path:
        return self.trips.path(number) / "data"

    def _begin(self, mover: "Mover", number: int) -> Trip:
        config = load_config()
        source, path = config.locate(self.location)
        destination, target = config.address(self._staging(number) / self.arrival.name)
        kind = mover.kind(source, path)
        if kind is None:
            raise CampaignError("there is nothing at that path")
        items = [item(path, target, recursive=kind == "dir")]
        if manifest := _find_manifest(mover, source, path):
            items.append(item(manifest, target + SUFFIX))
        label = f"campaign {self.state.run.name} input"
        intent = {
            "url": self.url,
            "label": label,
            "source": source,
            "destination": destination,
            "items": items,
        }
        return Trip.begin(self.trips, number, intent, mover)

    def _look(self, trip: Trip, mover: "Mover") -> Iterator[str]:
        is_new = trip.task is None
        if is_new:
            self._inherit(trip)
        state, trouble = trip.progress(mover)
        if is_new and trip.task:
            yield f"Transferring {self.url} as the Globus task {trip.task}."
        if state == "stuck":
            yield f"{self.url} has to wait: {trouble}; see https://app.globus.org/activity/{trip.task}."
        failure = trouble if state == "failed" else self._commit(trip) if state == "moved" else None
        if self.arrival.exists():
            bare = not manifest_path(self.arrival).exists()
            yield f"{self.url} has arrived{', with no manifest to check it against' * bare}."
        elif failure:
            self.state.refresh()
            if trip.end(failure, order=self.state.commands.last, revision=self.state.plans.revision):
                yield from self._fail_readers(failure)

    def _inherit(self, trip: Trip) -> None:
        """Take over what the last try brought, so that Globus sends only the files that differ."""
        if trip.number == 1:
            return
        earlier = Trip.numbered(self.trips, trip.number - 1)
        shapes = [[entry["recursive"] for entry in one.intent["items"]] for one in (earlier, trip)]
        if shapes[0] == shapes[1]:
            with contextlib.suppress(OSError):  # nothing had come, or another process was quicker
                os.rename(self._staging(earlier.number), self._staging(trip.number))
        else:
            shutil.rmtree(self._staging(earlier.number), ignore_errors=True)

    def _commit(self, trip: Trip) -> str | None:
        """Verify, and rename into place. Says what is wrong, if anything is."""
        staging = self._staging(trip.number)
        data, has_manifest = staging / self.arrival.name, len(trip.intent["items"]) > 1
        types = {
            source.type
            for reader in self.readers
            for source in reader.stage.inputs.values()
            if source.kind == "globus" and source.location == self.location and source.type
        }
        try:
            if not staging.exists():
                return f"Globus has finished, and nothing is in {staging}: check the collection's `root`"
            if flaw := arrival_flaw(data, has_manifest, sorted(types)):
                return f"what arrived is not usable: {flaw}"
            for path in (data, manifest_path(data))[: 1 + has_manifest]:
                make_durable(path)
            sync(staging)
            self.arrival.parent.parent.mkdir(exist_ok=True)
            os.rename(staging, self.arrival.parent)
            sync(self.arrival.parent.parent)
        except OSError as error:  # also when another process has just committed it
            return f"what arrived cannot be committed ({error})"
        return None

    def _fail_readers(self, why: str) -> Iterator[str]:
        reason = f"Cannot fetch {self.url}: {why}; `campaign run` tries again."
        for reader in self.readers:
            self.state.record(reader, StageFailure(reason=reason))
        yield reason


def _find_manifest(mover: "Mover", collection: str, path: str) -> str | None:
    """Beside an artifact, or where a run directory keeps those of its checkpoints."""
    places = [path + SUFFIX]
    if match := _CHECKPOINT.fullmatch(path):
        places.append(f"{match[1]}/manifests{match[2] or ''}/step-{int(match[3])}.json")
    for place in places:
        try:
            if mover.kind(collection, place):
                return place
        except GlobusRefused as error:
            if error.status != 403:  # a shared folder often lies in one that is not
                raise
    return None
