"""Tells a whole torchtitan checkpoint from a torn one, and one that can be resumed from an export."""

import re
from pathlib import Path

from campaign.base.files import is_file, names_in
from campaign.frameworks.protocol import CheckpointLayout, Completeness

_DCP = ".metadata"
_BACKEND = "metadata.pkl"  # of `torch_checkpointing`, which renames the folder into place when it is whole
_HF_INDEX = "model.safetensors.index.json"
_BACKEND_SHARD = re.compile(r"(model|optimizer|train_state)_\d+\.pt")
_HF_ENTRY = re.compile(r"sharded|(shard-\d+-)?model-\d+-of-\d+\.safetensors|model\.safetensors\.index\.json")
# Keys in `.metadata`. Other trainers put `model.` before a weight's name, and torchtitan does not.
_TRAINING_KEY = re.compile(rb"(train_state|optimizer|lr_scheduler)\.")
_WEIGHT_KEY = re.compile(rb"(?<!\.)(tok_embeddings\.weight|layers\.0\.attention)")
_CHUNK_BYTES = 1 << 20


class TorchtitanLayout(CheckpointLayout):
    """`step-N/` is whole once it holds its index, which is written after every rank's shard.

    By default the last step's save holds only the model. Step 0 is a seed checkpoint, which does too, and
    which torchtitan knows how to start from.
    """

    name_pattern = r"step[-_]?(\d+)"

    def recognises(self, names: frozenset[str]) -> bool:
        # ezpz writes the same files and meta.json, and is whole only with its marker.
        if "meta.json" in names:
            return False
        return _is_dcp(names) or _BACKEND in names or _is_hf_export(names) or not names

    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        if is_file(path):
            return Completeness(path)
        names = names_in(path)
        if _DCP in names:
            return Completeness(path / _DCP, model_only=step > 0 and _lists_only_weights(path / _DCP))
        if _BACKEND in names:
            kinds = {match[1] for name in names if (match := _BACKEND_SHARD.fullmatch(name))}
            return Completeness(path / _BACKEND, model_only=step > 0 and kinds == {"model"})
        if _HF_INDEX in names:
            return Completeness(path / _HF_INDEX, model_only=True)
        if not names:
            return Completeness(path / _DCP, "it is empty")
        last = _HF_INDEX if _is_hf_export(names) else _DCP
        return Completeness(path / last, f"it has no {last}")


def _is_dcp(names: frozenset[str]) -> bool:
    return _DCP in names or any(name.endswith(".distcp") for name in names)


def _is_hf_export(names: frozenset[str]) -> bool:
    """What `last_save_in_hf` writes: weights, without the configuration that `save_pretrained` adds."""
    return bool(names) and all(_HF_ENTRY.fullmatch(name) for name in names)


def _lists_only_weights(metadata: Path) -> bool:
    """Searches the bytes, since a pickle is not safe to load. A full checkpoint shows in the first chunk."""
    has_weights, text = False, b""
    with open(metadata, "rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            text = text[-64:] + chunk
            if _TRAINING_KEY.search(text):
                return False
            has_weights = has_weights or bool(_WEIGHT_KEY.search(text))
    return has_weights
