"""Describes committed outputs and checkpoints as JSON, and checks them against their manifests."""

import logging

from campaign.artifacts.checksums import file_names
from campaign.artifacts.lineage import lineage
from campaign.artifacts.manifest import manifest_damage
from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.checkpoints.retention import is_pinned
from campaign.journal.catalog import Entry
from campaign.journal.state import State

log = logging.getLogger(__name__)


def _readable_manifest(entry: Entry) -> Record:
    manifest = entry.manifest()
    if manifest is None or "files" not in manifest:
        raise CampaignError(f"the manifest {entry.manifest_file} is missing or damaged")
    return manifest


def describe_entry(state: State, entry: Entry) -> Record:
    try:
        manifest = _readable_manifest(entry)
    except CampaignError as error:
        log.debug("Listing %s without its manifest: %s", entry.reference, error)
        manifest = {"files": {}}
    return {
        "ref": entry.reference,
        "name": entry.path.name,
        "type": manifest.get("type"),
        "stage": entry.stage,
        "step": entry.step,
        "path": str(entry.path),
        "bytes": sum(file.get("size", 0) for file in manifest["files"].values()),
        "created": manifest.get("created"),
        "pinned": is_pinned(state, entry.stage, entry.generation, entry.step or 0) and not entry.output,
    }


def damage_of(entry: Entry) -> str | None:
    """Reads every byte. A trainer may add files to its checkpoint, but nobody may to an output."""
    try:
        manifest = _readable_manifest(entry)
        sums = manifest["files"]
        damage = manifest_damage(entry.path, manifest)
        extra = [] if damage or not entry.output else sorted(set(file_names(entry.path)) - set(sums))
    except (CampaignError, OSError, KeyError, TypeError) as error:
        return str(error)
    return damage or next((f"{name} was added" for name in extra if "__pycache__" not in name), None)


def lineage_of(entry: Entry) -> Record:
    return {"ref": entry.reference, "path": str(entry.path), "lineage": lineage(_readable_manifest(entry))}
