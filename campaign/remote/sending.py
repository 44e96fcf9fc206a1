"""Sending an artifact to a collection.

It travels under a hidden name, and is renamed once Globus has checked it and its manifest is in place.
So whoever finds it at its path finds it whole.
"""

import hashlib
import logging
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
from campaign.remote.transfer_attempts import TransferAttempt, item

if TYPE_CHECKING:
    from campaign.remote.transfer_client import GlobusTransfer

log = logging.getLogger(__name__)


def _folder(state: State) -> Path:
    return state.run.path / "transfers" / "out"


def unfinished_sends(state: State) -> list[TransferAttempt]:
    attempts = (TransferAttempt.latest(Numbered(folder)) for folder in sorted(_folder(state).glob("*")))
    return [attempt for attempt in attempts if attempt and attempt.outcome is None]


def begin_send(state: State, reference: str, url: str, globus: "GlobusTransfer") -> TransferAttempt:
    """The attempt that takes the artifact there: one that is under way or has succeeded, else a new one."""
    config, entry = load_config(), resolve(state, reference)
    location = url.removeprefix("globus://")
    if url.endswith("/"):
        location += entry.path.name
    destination, path = config.locate(location)
    identity = (entry.manifest() or {}).get("id")
    if identity is None:
        raise BadInput(f"{entry.reference} has no manifest, so nobody could verify it")
    digest = hashlib.sha256(f"{identity} {destination} {path}".encode()).hexdigest()[:16]
    attempts = Numbered(_folder(state) / digest)
    last = TransferAttempt.latest(attempts)
    if last and last.outcome is None:
        return last
    if globus.kind(destination, path):
        latest = TransferAttempt.latest(attempts)
        if latest and not (latest.outcome or {}).get("failure"):
            return latest
        raise BadInput(f"globus://{location} exists, and is never overwritten: choose another path")
    config.address(state.run.path if entry.path.is_relative_to(state.run.path) else entry.path)
    pin = _pin(state, entry)
    try:
        data, manifest = _stable_copy(state, entry)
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
        return TransferAttempt.begin(attempts, last.number + 1 if last else 1, intent, globus)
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
    if pin and _is_ours(state, pin) and all(other.intent["pin"] != pin for other in unfinished_sends(state)):
        append_command(state.run.commands, "unpin", [pin])


def _stable_copy(state: State, entry: Entry) -> tuple[Path, Path]:
    """The data and its manifest, where no running trainer will delete them."""
    if entry.output or entry.step is None or not entry.current or state.status(entry.stage).state == "done":
        return entry.path, entry.manifest_file
    held = hold_checkpoint(StageRun(state, state.plans.stages[entry.stage]), entry.step)
    return held, entry.manifest_file if held == entry.path else manifest_path(held)


def advance_send(state: State, attempt: TransferAttempt, globus: "GlobusTransfer") -> Iterator[str]:
    """Submit or poll the transfer, and finish it once Globus has. Yields lines for the user."""
    what, url = attempt.intent["artifact"], attempt.intent["url"]
    is_new = attempt.task is None
    word, problem = attempt.progress(globus)
    if is_new and attempt.task:
        yield f"Sending {what} to {url} as the Globus task {attempt.task}."
    if word == "stuck":
        yield f"{what} has to wait: {problem}; see https://app.globus.org/activity/{attempt.task}."
    if word in ("succeeded", "failed"):
        failure = _rename_into_place(attempt, globus) if word == "succeeded" else problem
        if attempt.end(failure):
            _unpin(state, attempt.intent["pin"])
            yield describe_outcome(attempt)


def describe_outcome(attempt: TransferAttempt) -> str:
    what, url = attempt.intent["artifact"], attempt.intent["url"]
    if failure := (attempt.outcome or {}).get("failure"):
        return f"Cannot send {what} to {url}: {failure}; `campaign remote send` tries again."
    return f"{what} is at {url}."


def _rename_into_place(attempt: TransferAttempt, globus: "GlobusTransfer") -> str | None:
    """Give the manifest and then the artifact their names. Says what went wrong, if anything did."""
    intent = attempt.intent
    collection, hidden, path = intent["destination"], intent["items"][0]["to"], intent["path"]
    try:
        if globus.kind(collection, path):
            # Either the renames have been done already, or something else has taken the path meanwhile.
            return "something else has appeared at that path" if globus.kind(collection, hidden) else None
        for suffix in (SUFFIX, ""):
            try:
                globus.rename(collection, hidden + suffix, path + suffix)
            except GlobusRefused as error:
                if globus.kind(collection, hidden + suffix) or not globus.kind(collection, path + suffix):
                    raise
                log.debug("An earlier call has done this rename: %s", error)
    except GlobusRefused as error:
        return str(error)
    return None
