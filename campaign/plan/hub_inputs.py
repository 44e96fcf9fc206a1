"""Inputs from the Hugging Face hub. They are fetched when the plan is written, as jobs often cannot."""

from pathlib import Path

from campaign.base.errors import BadInput
from campaign.journal.stage_version import StageVersion
from campaign.spec.stage import Stage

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


def download_inputs(stage: Stage, old: StageVersion | None) -> dict[str, str]:
    """The folder of each hub input. One that was fetched before keeps its revision."""
    return {
        name: old.downloads[name]
        if old and old.stage.inputs.get(name) == source
        else _download(source.location or "")
        for name, source in stage.inputs.items()
        if source.kind == "hub"
    }


def _download(location: str) -> str:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise BadInput(f"hf://{location} needs huggingface_hub: install the `train` extra") from None

    repository, _, revision = location.partition("@")
    try:
        for ignored in (_OTHER_RUNTIMES + _OTHER_WEIGHTS, _OTHER_RUNTIMES):
            folder = snapshot_download(repository, revision=revision or None, ignore_patterns=ignored)
            if any(Path(folder).glob("*.safetensors")):
                break
    except Exception as error:  # the hub's client has no common base for its errors and its transport's
        raise BadInput(f"cannot fetch hf://{location}: {str(error).strip().splitlines()[0]}") from None
    return str(folder)
