"""Checks transferred files against their manifest, and against the type that their readers expect."""

import logging
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from campaign.artifacts.checksums import find_damage
from campaign.artifacts.lineage import lineage
from campaign.artifacts.manifest import manifest_path, read_manifest
from campaign.artifacts.types import TYPES
from campaign.base.disk import Record
from campaign.base.errors import CampaignError

log = logging.getLogger(__name__)


def transfer_damage(path: Path, needs_manifest: bool = False, types: Iterable[str] = ()) -> str | None:
    """What is wrong with `path`, if anything. Reads every byte if a manifest lies beside it."""
    if not path.exists():
        return f"{path.name} is missing"
    try:
        manifest = read_manifest(manifest_path(path))
    except CampaignError as error:
        return f"its manifest cannot be read ({error})"
    if manifest is None and needs_manifest:
        return "its manifest is missing"
    if manifest is not None and not _is_well_formed(manifest):
        return "its manifest is damaged"
    for wanted in types:
        if manifest and not issubclass(TYPES[manifest["type"]], TYPES[wanted]):
            return f"it is a {manifest['type']}, not a {wanted}"
        if flaw := TYPES[wanted](path).flaw():
            return f"it has to be a {wanted}, and it {flaw}"
    try:
        return find_damage(path, manifest["files"]) if manifest else None
    except IsADirectoryError as error:
        return f"{Path(error.filename).name} is a folder, not a file"


def _is_well_formed(manifest: Record) -> bool:
    """It has all that a job will read of it, and names no file outside its artifact."""
    try:
        lineage(manifest)
        return manifest["type"] in TYPES and all(
            not name.startswith("/")
            and ".." not in PurePosixPath(name).parts
            and "\0" not in name
            and isinstance(entry["size"], int)
            and isinstance(entry["xxh3_128"], str)
            for name, entry in manifest["files"].items()
        )
    except (KeyError, TypeError, AttributeError) as error:
        log.debug("A transferred manifest is malformed: %r", error)
        return False
