"""Sending an artifact to a collection.

It travels under a hidden name, and is renamed once Globus has checked it and its manifest is in place.
So whoever finds it at its path finds it whole.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from campaign.artifacts.checksums import find_damage
from campaign.artifacts.manifest import SUFFIX, manifest_path
from campaign.base.disk import Numbered, read_record
from campaign.base.errors import BadInput, CampaignError
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import hold_checkpoint
from campaign.checkpoints.retention import is_pinned, pin_name
from campaign.journal.catalog import Entry, resolve
from campaign.journal.commands import append_command
from campaign.journal.state import State
from campaign.remote.config import load_config
from campaign.remote.errors import GlobusRefused
from campaign.remote.trips import Trip, item

if TYPE_CHECKING:
    from campaign.remote.mover import Mover


def _folder(state: State) -> Path:
    return state.run.path / "transfers" / "out"


def unfinished_sends(state: State) -> list[Trip]:
    trips = (Trip.latest(Numbered(folder)) for folder in sorted(_folder(state).glob("*")))
    return [trip for trip in trips if trip and trip.outcome is None]


def begin_send(state: State, reference: str, url: str, mover: "Mover") -> Trip:
    """The trip that takes the artifact there: one that is under way or has succeeded, else a new one."""
    config, entry = load_config(), resolve(state, reference)
    location = url.removeprefix("globus://") + entry.path.name * url.endswith("/")
    destination, path = config.locate(location)
    identity = (entry.manifest() or {}).get("id")
    if identity is None:
        raise BadInput(f"{entry.reference} has no manifest, so nobody could verify it")
    digest = hashlib.sha256(f"{identity} {destination} {path}".encode()).hexdigest()[:16]
    trips = Numbered(_folder(state) / digest)
    last = Trip.latest(trips)
    if last and last.outcome is None:
        return last
    if mover.kind(destination, path):
        latest = Trip.latest(trips)
        if latest and not (latest.outcome or {}).get("failure"):
            return latest
        raise BadInput(f"globus://{location} exists, and is never overwritten: choose another path")
    config.address(state.run.path if entry.path.is_relative_to(state.run.path) else entry.path)
    pin = _pin(state, entry)
    try:
        data, manifest = _steady_copy(state, entry)
        if damage := find_damage(data, (read_record(manifest) or {"files": {}})["files"]):
            raise CampaignError(f"{entry.reference} has changed since it was committed: {damage} in {data}")
        (source, origin), (beside, manifest_origin) = config.address(data), config.address(manifest)
        if beside != source:
            raise BadInput(f"{data} and its manifest lie in two collections, and one has to hold both")
        hidden = str(PurePosixPath(path).with_name(f".{PurePosixPath(path).name}.{digest}"))
        intent = {
            "artifact": entry.reference,
            "url": f"globus://{location}",
            "path": path,
            "pin": pin,
            "label": f"campaign {state.run.name} artifact",
            "source": source,
            "destination": destination,
            "items": [item(origin, hidden, data.is_dir()), item(manifest_origin, hidden + SUFFIX)],
        }
        return Trip.begin(trips, last.number + 1 if last else 1, intent, mover)
    except BaseException:
        _unpin(state, pin)
        raise


def _pin(state: State, entry: Entry) -> str | None:
    """Keep a checkpoint from being pruned on the way. None if the pin is not ours to take away later."""
    if entry.output or entry.step is None:
        return None
    name = pin_name(entry.stage, entry.generation, entry.step)
    if is_pinned(state, entry.stage, entry.generation, entry.step):
        return name if _is_ours(state, name) else None
    append_command(state.run.commands, "pin", [name], reason="it is being sent", sending=True)
    state.refresh()
    return name


def _is_ours(state: State, pin: str) -> bool:
    command = state.commands.latest("pin", pin)
    return command is not None and command.sending


def _unpin(state: State, pin: str | None) -> None:
    state.refresh()
    if pin and _is_ours(state, pin) and all(trip.intent["pin"] != pin for trip in unfinished_sends(state)):
        append_command(state.run.commands, "unpin", [pin])


def _steady_copy(state: State, entry: Entry) -> tuple[Path, Path]:
    """The data and its manifest, where no running trainer will delete them."""
    if entry.output or entry.step is None or not entry.current or state.status(entry.stage).state == "done":
        return entry.path, entry.manifest_file
    held = hold_checkpoint(StageRun(state, state.plans.stages[entry.stage]), entry.step)
    return held, entry.manifest_file if held == entry.path else manifest_path(held)


def tend_send(state: State, trip: Trip, mover: "Mover") -> Iterator[str]:
    what, url = trip.intent["artifact"], trip.intent["url"]
    is_new = trip.task is None
    word, trouble = trip.progress(mover)
    if is_new and trip.task:
        yield f"Sending {what} to {url} as the Globus task {trip.task}."
    if word == "stuck":
        yield f"{what} has to wait: {trouble}; see https://app.globus.org/activity/{trip.task}."
    if word in ("moved", "failed"):
        failure = _reveal(trip, mover) if word == "moved" else trouble
        if trip.end(failure):
            _unpin(state, trip.intent["pin"])
            yield describe_end(trip)


def describe_end(trip: Trip) -> str:
    what, url = trip.intent["artifact"], trip.intent["url"]
    if failure := (trip.outcome or {}).get("failure"):
        return f"Cannot send {what} to {url}: {failure}; `campaign remote send` tries again."
    return f"{what} is at {url}."


def _reveal(trip: Trip, mover: "Mover") -> str | None:
    collection, hidden, path = trip.intent["destination"], trip.intent["items"][0]["to"], trip.intent["path"]
    try:
        if mover.kind(collection, path):
            # Either the renames have been done already, or something else has taken the path meanwhile.
            return "something else has appeared at that path" if mover.kind(collection, hidden) else None
        for suffix in (SUFFIX, ""):
            try:
                mover.rename(collection, hidden + suffix, path + suffix)
            except GlobusRefused:
                if mover.kind(collection, hidden + suffix) or not mover.kind(collection, path + suffix):
                    raise  # otherwise an earlier call has done it
    except GlobusRefused as error:
        return str(error)
    return None
