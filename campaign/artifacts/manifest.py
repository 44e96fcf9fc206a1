"""Manifests: what an artifact holds, and where it came from."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import xxhash

from campaign.artifacts.checksums import Sums, file_names, sum_files
from campaign.artifacts.types import TYPES, Artifact
from campaign.base.disk import Record, read_record, sync, write_record

SUFFIX = ".manifest.json"


def manifest_path(artifact: Path) -> Path:
    """An output's manifest lies beside it, so that the output holds only what its stage wrote."""
    return artifact.with_name(artifact.name + SUFFIX)


def describe(artifact: Artifact, sums: Sums, provenance: Record) -> Record:
    where = {"name": artifact.name, "type": artifact.type, "stage": artifact.stage, "step": artifact.step}
    identity = xxhash.xxh3_128_hexdigest(json.dumps(sums, sort_keys=True).encode())
    return {"id": identity, **where, "created": time.time(), "provenance": provenance, "files": sums}


def make_durable(root: Path) -> None:
    names = file_names(root)
    for path in {*(root / name for name in names), *((root / name).parent for name in names)}:
        sync(path)


def _settle_links(root: Path) -> None:
    """Replace links by what they point at, which may be deleted later or be missed after a rename."""
    inside = (Path(folder, name) for folder, dirs, files in os.walk(root) for name in dirs + files)
    for link in [root] if root.is_symlink() else [path for path in inside if path.is_symlink()]:
        target = link.resolve()
        if target.exists() and not link.is_relative_to(target):
            link.unlink()
            (shutil.copytree if target.is_dir() else shutil.copy2)(target, link)


def seal_outputs(outputs: Mapping[str, Artifact], folder: Path, provenance: Record) -> None:
    """Move each output into `folder` beside its manifest, ready to be committed by one rename."""
    folder.mkdir()
    for artifact in outputs.values():
        _settle_links(artifact.path)
    for output, artifact in outputs.items():
        path = folder / artifact.name
        os.rename(artifact.path, path)
        make_durable(path)
        write_record(
            manifest_path(path), {"output": output, **describe(artifact, sum_files(path), provenance)}
        )
    contents = {
        output: {"name": artifact.name, "type": artifact.type, "stage": artifact.stage, "step": artifact.step}
        for output, artifact in outputs.items()
    }
    write_record(folder / "outputs.json", {"outputs": contents, "provenance": provenance})


def read_outputs(folder: Path) -> dict[str, Artifact]:
    """The outputs that were committed as `folder`; none if it does not exist."""
    contents = read_record(folder / "outputs.json") or {"outputs": {}}
    return {
        output: TYPES[entry["type"]](folder / entry["name"], entry["stage"], entry["step"])
        for output, entry in contents["outputs"].items()
    }
