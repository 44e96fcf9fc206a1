"""Inputs from the Hugging Face hub. They are fetched when the plan is written, as jobs often cannot."""

import glob
import logging
from pathlib import Path
from typing import Any

from campaign.base.errors import BadInput
from campaign.journal.stage_version import StageVersion
from campaign.spec.inputs import split_hub_dataset
from campaign.spec.stage import Input, Stage

log = logging.getLogger(__name__)

_OTHER_RUNTIMES = [
    "*.onnx",
    "*.onnx_data",
    "onnx/*",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
    "*.gguf",
    "coreml/*",
]
_OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.mlmodel", "original/*", "runs/*"]
_WITHOUT_WEIGHTS = [*_OTHER_RUNTIMES, *_OTHER_WEIGHTS, "*.safetensors"]


def download_inputs(stage: Stage, *earlier: StageVersion | None) -> dict[str, str]:
    """The path of each hub input. It keeps the revision of the first of the `earlier` that has fetched it."""
    paths = {}
    for name, source in stage.inputs.items():
        if source.kind == "hub":
            fetched = (old.downloads[name] for old in earlier if old and old.stage.inputs.get(name) == source)
            paths[name] = next(fetched, None) or str(_download(source.location or ""))
    return paths


def small_download(source: Input) -> Path:
    """Fetches a data set, or a model without its weights."""
    return _download(source.location or "", weights=False)


def find_on_disk(source: Input) -> Path | None:
    """What `small_download` would give, if the hub's cache has it. Needs no network."""
    try:
        return _download(source.location or "", weights=False, local_files_only=True)
    except BadInput as error:
        log.debug("Not in the hub's cache: %s", error)
        return None


def commit_of(download: Path) -> str:
    """The hub's cache keeps each revision in `snapshots/COMMIT`."""
    places = (download, *download.parents)
    return next((place for place in places if place.parent.name == "snapshots"), download).name


def _download(location: str, weights: bool = True, **options: Any) -> Path:
    if location.startswith("datasets/"):
        name, commit, path = split_hub_dataset(location)
        wanted = [glob.escape(path), f"{glob.escape(path)}/*"] if path else None
        if wanted and path.endswith(".bin"):  # Megatron's index says how to read it
            wanted.append(glob.escape(path.removesuffix("bin") + "idx"))
        found = (
            _snapshot(location, name, commit, repo_type="dataset", allow_patterns=wanted, **options) / path
        )
        if not found.exists():
            raise BadInput(f"cannot fetch hf://{location}: {name} has no {path or 'files'}")
        return found
    repository, _, revision = location.partition("@")
    for ignored in (_OTHER_RUNTIMES + _OTHER_WEIGHTS, _OTHER_RUNTIMES) if weights else (_WITHOUT_WEIGHTS,):
        folder = _snapshot(location, repository, revision or None, ignore_patterns=ignored, **options)
        if any(folder.glob("*.safetensors")):
            break
    return folder


def _snapshot(location: str, repository: str, revision: str | None, **options: Any) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise BadInput(f"hf://{location} needs huggingface_hub: install the `train` extra") from None
    try:
        return Path(snapshot_download(repository, revision=revision, **options))
    except Exception as error:  # the hub's client has no common base for its errors and its transport's
        why = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(f"cannot fetch hf://{location}: {why}") from None
