"""Transfers one `globus://` input into the run directory, verifies it, and renames it into place."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from campaign.artifacts.manifest import SUFFIX, make_durable, manifest_path
from campaign.base.disk import Numbered, discard, sync
from campaign.base.errors import CampaignError
from campaign.journal.events import StageFailure
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.node.diagnostics import ignoring
from campaign.remote.config import load_config
from campaign.remote.errors import GlobusRefused, Unreachable
from campaign.remote.transfer_attempts import TransferAttempt, item
from campaign.remote.verification import transfer_damage

if TYPE_CHECKING:
    from campaign.remote.transfer_client import GlobusTransfer

_CHECKPOINT = re.compile(r"(.*/stages/[^/]+)/checkpoints(\.\d+)?/(?:.*\D)?(\d+)\D*")

log = logging.getLogger(__name__)


class InputFetch:
    """One input's transfer. `readers` are the stages that wait for it, and that fail if it does.

    A transfer that has failed is tried again only after a new operator command or a new plan.
    """

    def __init__(self, state: State, location: str, readers: list[StageVersion]) -> None:
        self.state, self.location, self.readers = state, location, readers
        self.url = f"globus://{location}"
        self.arrival = state.run.arrival(location)
        self.attempts = Numbered(state.run.path / "transfers" / "in" / self.arrival.parent.name)

    def advance(self, globus: Callable[[], "GlobusTransfer"]) -> Iterator[str]:
        """Start, poll or commit the transfer, whichever is next. Yields lines for the user."""
        attempt = TransferAttempt.latest(self.attempts)
        outcome = attempt.outcome if attempt else None
        if (
            outcome
            and outcome["order"] >= self.state.commands.last
            and outcome["revision"] >= self.state.plans.revision
        ):
            # Nobody has asked for anything since. Whoever saw the failure may have died before saying so.
            yield from self._fail_readers(outcome["failure"])
            return
        under_way = None if outcome else attempt
        try:
            under_way = under_way or self._begin(globus(), attempt.number + 1 if attempt else 1)
            yield from self._poll(under_way, globus())
        except CampaignError as error:
            if under_way or isinstance(error, Unreachable):
                yield f"{self.url} has to wait: {error}."
            else:
                yield from self._fail_readers(str(error))

    def _staging(self, number: int) -> Path:
        return self.attempts.path(number) / "data"

    def _begin(self, globus: "GlobusTransfer", number: int) -> TransferAttempt:
        config = load_config()
        source, path = config.locate(self.location)
        destination, target = config.address(self._staging(number) / self.arrival.name)
        kind = globus.kind(source, path)
        if kind is None:
            raise CampaignError("there is nothing at that path")
        items = [item(path, target, recursive=kind == "dir")]
        if manifest := _find_manifest(globus, source, path):
            items.append(item(manifest, target + SUFFIX))
        label = f"campaign {self.state.run.name} input"
        intent = {
            "url": self.url,
            "label": label,
            "source": source,
            "destination": destination,
            "items": items,
        }
        return TransferAttempt.begin(self.attempts, number, intent, globus)

    def _poll(self, attempt: TransferAttempt, globus: "GlobusTransfer") -> Iterator[str]:
        is_new = attempt.task is None
        if is_new:
            self._reuse_earlier_files(attempt)
        state, problem = attempt.progress(globus)
        if is_new and attempt.task:
            yield f"Transferring {self.url} as the Globus task {attempt.task}."
        if state == "stuck":
            yield f"{self.url} has to wait: {problem}; see https://app.globus.org/activity/{attempt.task}."
        failure = problem if state == "failed" else None
        if state == "succeeded":
            failure = self._commit(attempt)
        if self.arrival.exists():
            caveat = "" if manifest_path(self.arrival).exists() else ", with no manifest to check it against"
            yield f"{self.url} has arrived{caveat}."
        elif failure:
            self.state.refresh()
            if attempt.end(failure, order=self.state.commands.last, revision=self.state.plans.revision):
                yield from self._fail_readers(failure)

    def _reuse_earlier_files(self, attempt: TransferAttempt) -> None:
        """Take over what the last try brought, so that Globus sends only the files that differ."""
        if attempt.number == 1:
            return
        earlier = TransferAttempt.numbered(self.attempts, attempt.number - 1)
        shapes = [[entry["recursive"] for entry in one.intent["items"]] for one in (earlier, attempt)]
        if shapes[0] == shapes[1]:
            with ignoring("reuse the earlier files"):  # nothing had come, or another process was quicker
                os.rename(self._staging(earlier.number), self._staging(attempt.number))
        else:
            discard(self._staging(earlier.number))

    def _commit(self, attempt: TransferAttempt) -> str | None:
        """Verify, and rename into place. Says what is wrong, if anything is."""
        staging = self._staging(attempt.number)
        data, has_manifest = staging / self.arrival.name, len(attempt.intent["items"]) > 1
        types = {
            source.type
            for reader in self.readers
            for source in reader.stage.inputs.values()
            if source.kind == "globus" and source.location == self.location and source.type
        }
        try:
            if not staging.exists():
                return f"Globus has finished, and nothing is in {staging}: check the collection's `root`"
            if flaw := transfer_damage(data, has_manifest, sorted(types)):
                return f"what arrived is not usable: {flaw}"
            make_durable(data)
            if has_manifest:
                make_durable(manifest_path(data))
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


def _find_manifest(globus: "GlobusTransfer", collection: str, path: str) -> str | None:
    """Beside an artifact, or where a run directory keeps those of its checkpoints."""
    places = [path + SUFFIX]
    if match := _CHECKPOINT.fullmatch(path):
        places.append(f"{match[1]}/manifests{match[2] or ''}/step-{int(match[3])}.json")
    for place in places:
        try:
            if globus.kind(collection, place):
                return place
        except GlobusRefused as error:
            if error.status != 403:  # a shared folder often lies in one that is not
                raise
            log.debug("Cannot look for a manifest at %s: %s", place, error)
    return None
