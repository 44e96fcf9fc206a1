"""Where an artifact came from. Each manifest carries its ancestors, so lineage outlives them and travels."""

from collections.abc import Iterable

from campaign.base.disk import Record


def summary(manifest: Record) -> Record:
    """A manifest without its files and its ancestors."""
    made = {key: value for key, value in manifest["provenance"].items() if key != "ancestors"}
    return {key: manifest[key] for key in ("id", "name", "type", "step", "created")} | made


def lineage_key(manifest: Record) -> str:
    made = manifest["provenance"]
    return (
        f"{made['campaign_id']}/{made['stage']}/{made['generation']}/{manifest['name']}/{manifest['id'][:8]}"
    )


def input_lineage(inputs: Iterable[tuple[str, str, Record | None]]) -> Record:
    """The part of a provenance that its inputs give. Each has a name, a location and perhaps a manifest."""
    parents = []
    ancestors: Record = {}
    for name, location, manifest in inputs:
        parents.append({"input": name, "location": location, "key": manifest and lineage_key(manifest)})
        if manifest:
            ancestors |= manifest["provenance"]["ancestors"] | {lineage_key(manifest): summary(manifest)}
    return {"parents": parents, "ancestors": ancestors}


def lineage(manifest: Record) -> list[Record]:
    """The artifact and then its ancestors, each once, nearest first. `parents` name others by their `key`."""
    known = manifest["provenance"]["ancestors"] | {lineage_key(manifest): summary(manifest)}
    keys = [lineage_key(manifest)]
    seen = set(keys)
    for key in keys:
        fresh = [
            parent["key"] for parent in known[key]["parents"] if parent["key"] and parent["key"] not in seen
        ]
        keys += dict.fromkeys(fresh)
        seen.update(fresh)
    return [{"key": key, **known[key]} for key in keys]
