"""Manifests: what an artifact holds, and where it came from."""

import json
import stat
from collections.abc import Mapping
from pathlib import Path

import xxhash

from campaign.artifacts.checksums import LOCAL_HASHER, Hasher, Sums, file_names, find_damage, sum_files
from campaign.artifacts.types import TYPES, Artifact
from campaign.base import clock, liveness
from campaign.base.disk import (
    FORMAT,
    Record,
    copy,
    make_folder,
    read_record,
    remove,
    rename,
    sync,
    write_record,
)
from campaign.base.files import entries_in, exists, status_of
from campaign.base.storage import retrying

SUFFIX = ".manifest.json"
COMPANIONS = "companions"  # the key for files beside a checkpoint that belong to it; named from its parent
FORMAT_WITH_PARTS = 2


def manifest_path(artifact: Path) -> Path:
    """An output's manifest lies beside it, so that the output holds only what its stage wrote."""
    return artifact.with_name(artifact.name + SUFFIX)


def describe(artifact: Artifact, sums: Sums, provenance: Record) -> Record:
    where = {"name": artifact.name, "type": artifact.type, "stage": artifact.stage, "step": artifact.step}
    identity = xxhash.xxh3_128_hexdigest(json.dumps(sums, sort_keys=True).encode())
    return {"id": identity, **where, "created": clock.now(), "provenance": provenance, "files": sums}


def write_manifest(path: Path, manifest: Record) -> None:
    """Format 1 unless a file was hashed in parts, which the first release would take for damage."""
    in_parts = any("parts" in entry for entry in manifest["files"].values())
    write_record(path, {"format": FORMAT_WITH_PARTS if in_parts else FORMAT, **manifest})


def read_manifest(path: Path) -> Record | None:
    return read_record(path, newest=FORMAT_WITH_PARTS)


def companions_of(checkpoint: Path, manifest: Record | None) -> list[Path]:
    """The files or folders beside a checkpoint that belong to it."""
    names = {name.partition("/")[0] for name in (manifest or {}).get(COMPANIONS, ())}
    return [checkpoint.with_name(name) for name in sorted(names)]


def manifest_damage(path: Path, manifest: Record, hasher: Hasher = LOCAL_HASHER) -> str | None:
    """How an artifact or its companions differ from the manifest, if they do. Reads every byte."""
    damage, beside = find_damage(path, manifest["files"], hasher=hasher), manifest.get(COMPANIONS)
    return damage or (find_damage(path.parent, beside, hasher=hasher) if beside else None)


def make_durable(root: Path) -> None:
    names = file_names(root)
    for path in {*(root / name for name in names), *((root / name).parent for name in names)}:
        sync(path)
        liveness.tick()


@retrying
def _links_under(root: Path) -> list[tuple[Path, Path]]:
    """Each symbolic link that leads somewhere, with its target."""
    status = status_of(root, follow_symlinks=False)
    if status and stat.S_ISLNK(status.st_mode):
        return [(root, root.resolve(strict=True))] if exists(root) else []
    inside = [entry for entry in entries_in(root) if not entry.is_file(follow_symlinks=False)]
    return [link for entry in inside for link in _links_under(Path(entry.path))]


def _replace_links(root: Path) -> None:
    """Replace links by what they point at, which may be deleted later or be missed after a rename."""
    for link, target in _links_under(root):
        if not link.is_relative_to(target):
            remove(link)
            copy(target, link)


def seal_outputs(
    outputs: Mapping[str, Artifact], folder: Path, provenance: Record, hasher: Hasher = LOCAL_HASHER
) -> None:
    """Move each output into `folder` beside its manifest, ready to be committed by one rename."""
    make_folder(folder)
    for artifact in outputs.values():
        _replace_links(artifact.path)
    for output, artifact in outputs.items():
        path = folder / artifact.name
        rename(artifact.path, path)
        make_durable(path)
        manifest = describe(artifact, sum_files(path, hasher=hasher), provenance)
        write_manifest(manifest_path(path), {"output": output, **manifest})
    contents = {
        output: {"name": artifact.name, "type": artifact.type, "stage": artifact.stage, "step": artifact.step}
        for output, artifact in outputs.items()
    }
    write_record(folder / "outputs.json", {"outputs": contents, "provenance": provenance})


def _outputs_by_manifests(folder: Path) -> dict[str, Record]:
    """For a folder that has lost its `outputs.json`."""
    manifests = (read_manifest(Path(each.path)) for each in entries_in(folder) if each.name.endswith(SUFFIX))
    return {manifest["output"]: manifest for manifest in manifests if manifest and "output" in manifest}


def read_outputs(folder: Path) -> dict[str, Artifact]:
    """The outputs that were committed as `folder`; none if it does not exist."""
    contents = read_record(folder / "outputs.json") or {"outputs": _outputs_by_manifests(folder)}
    return {
        output: TYPES[entry["type"]](folder / entry["name"], entry["stage"], entry["step"])
        for output, entry in contents["outputs"].items()
    }
