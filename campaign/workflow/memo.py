"""How Parsl's memoization and checkpoints tell one artifact from another."""

import json

from parsl.dataflow.memoization import id_for_memo

from campaign.artifacts.manifest import manifest_path, read_manifest
from campaign.artifacts.types import Artifact
from campaign.base.files import files_under, is_folder, status_of
from campaign.workflow.observer import Outputs


def register_artifacts() -> None:
    """Leaves alone what the user has registered for these types."""
    for kind, identify in ((Artifact, _artifact_id), (Outputs, _outputs_id)):
        if kind not in id_for_memo.registry:
            id_for_memo.register(kind, identify)


def _artifact_id(artifact: Artifact, output_ref: bool = False) -> bytes:
    """The path is not enough: a run directory that is deleted and made again has the same ones."""
    contents = None if output_ref else _contents(artifact)
    return json.dumps([artifact.type, str(artifact), artifact.stage, artifact.step, contents]).encode()


def _contents(artifact: Artifact) -> object:
    """The checksum from its commit, or else its files' sizes and times. No large file is read."""
    if manifest := read_manifest(manifest_path(artifact.path)):
        return manifest["id"]
    files = sorted(files_under(artifact.path)) if is_folder(artifact.path) else [artifact.path]
    return [(str(file), status.st_size, status.st_mtime_ns) for file in files if (status := status_of(file))]


def _outputs_id(outputs: Outputs, output_ref: bool = False) -> bytes:
    return id_for_memo(dict(outputs), output_ref=output_ref)
