"""Recognising the checkpoints of common trainers, and telling whole ones from torn ones."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE
from campaign.base.disk import write_text
from campaign.checkpoints.series import main_series, series_of

_DEPTH = 4  # Lightning's default is lightning_logs/version_0/checkpoints/
_NAMES = {
    "marker": re.compile(r"step[-_]?(\d+)"),
    "hf": re.compile(r"checkpoint-(\d+)"),
    "megatron": re.compile(r"iter_(\d+)"),
    "deepspeed": re.compile(r"global_step(\d+)"),
    "lightning": re.compile(r"(?:.*[-_])?step=(\d+).*\.ckpt"),
}
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_UNFINISHED = re.compile(r"^[._]|tmp|temp|partial|staging", re.IGNORECASE)
_ALIAS = re.compile(r"(checkpoint[-_])?(last|latest)(-v\d+)?(\.ckpt|\.pth?)?")
_POINTERS = {"megatron": "latest_checkpointed_iteration.txt", "deepspeed": "latest"}
_HF_WEIGHTS = ("*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_HF_STATE = ("optimizer*", "scheduler.pt", "rng_state*.pth")


@dataclass(frozen=True)
class FoundCheckpoint:
    step: int
    path: Path
    layout: str
    seal: Path  # what the trainer writes last; it changes when the checkpoint is written again
    flaw: str | None  # why it is not whole

    @property
    def type(self) -> str:
        return "hf-checkpoint" if self.layout == "hf" else "dcp-checkpoint"


def scan(folder: Path, layout: str = "auto") -> list[FoundCheckpoint]:
    """The main series of checkpoints under `folder`, oldest first. Reads names and small text files only."""
    named = sorted(_walk(folder, _DEPTH))
    relative = {path: path.relative_to(folder).as_posix() for _, path, _ in named}
    marked = {series_of(relative[path]) for path in relative if (path / COMPLETE).exists()}
    found: dict[str, FoundCheckpoint] = {}
    last_whole: dict[str, Path] = {}
    for step, path, guess in named:
        series = series_of(relative[path])
        if layout != "auto":
            kind = layout
        elif series in marked and path.is_dir() and (guess == "marker" or (path / COMPLETE).exists()):
            kind = "marker"
        elif guess == "marker" and (path / ".metadata").exists() and not (path / "meta.json").exists():
            kind = "torchtitan"  # ezpz writes meta.json, and vouches only by its marker
        else:
            kind = guess
        try:
            seal, flaw = _judge(kind, step, path, last_whole.get(series))
        except FileNotFoundError:
            continue  # the trainer's own clean-up
        found[relative[path]] = FoundCheckpoint(step, path, kind, seal, flaw)
        if not flaw:
            last_whole[series] = path
    chosen = main_series([(name, not checkpoint.flaw) for name, checkpoint in found.items()])
    return sorted((found[name] for name in chosen), key=lambda checkpoint: checkpoint.step)


def _walk(folder: Path, depth: int) -> Iterator[tuple[int, Path, str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for entry in entries:
        path, is_folder = Path(entry.path), entry.is_dir()
        named = ((kind, pattern.fullmatch(entry.name)) for kind, pattern in _NAMES.items())
        kind, match = next(((kind, match) for kind, match in named if match), ("marker", None))
        if not match and is_folder and not _UNFINISHED.search(entry.name) and not entry.is_symlink():
            if any(path.glob("*_model_states.pt")):  # DeepSpeed's tags are free-form
                kind, match = "deepspeed", _LAST_NUMBER.search(entry.name)
            elif (path / COMPLETE).exists():
                match = _LAST_NUMBER.search(entry.name)
            elif depth > 1:
                yield from _walk(path, depth - 1)
        if match and (is_folder or kind == "lightning"):
            yield int(match[1]), path, kind


def _judge(layout: str, step: int, path: Path, before: Path | None) -> tuple[Path, str | None]:
    if layout == "hf":
        return path / "trainer_state.json", _hf_flaw(step, path, before)
    if layout in _POINTERS:
        return path, _pointed_flaw(layout, step, path, before)
    if path.is_file():
        return path, None
    needed = {"marker": [COMPLETE], "torchtitan": [".metadata"], "lightning": [".metadata", "meta.pt"]}[
        layout
    ]
    missing = next((name for name in needed if not (path / name).exists()), None)
    return path / needed[-1], f"it has no {missing}" if missing else None


def _hf_flaw(step: int, path: Path, before: Path | None) -> str | None:
    try:
        if json.loads((path / "trainer_state.json").read_bytes())["global_step"] != step:
            return "its trainer_state.json names another step"
    except (OSError, ValueError, KeyError, TypeError):
        return "its trainer_state.json is missing or cut short"
    if not any(any(path.glob(pattern)) for pattern in _HF_WEIGHTS):
        return "it has no weights"
    # Trainer resumes without these and says nothing. `save_only_model` always leaves them out.
    expected = [pattern for pattern in _HF_STATE if before and any(before.glob(pattern))]
    if (path / "scheduler.pt").exists() and not any(path.glob("global_step*")):
        expected.append("optimizer*")
    missing = next((pattern for pattern in expected if not any(path.glob(pattern))), None)
    return f"it has no {missing}" if missing else None


def _pointed_flaw(layout: str, step: int, path: Path, before: Path | None) -> str | None:
    """The pointer is rewritten in place, so an empty one says nothing, and the files have to tell."""
    pointer = path.with_name(_POINTERS[layout])
    named = _LAST_NUMBER.search(pointer.read_text(errors="replace")) if pointer.is_file() else None
    files = [file for file in path.rglob("*") if file.is_file()]
    if named and int(named[1]) < step:
        return f"{pointer.name} does not name it yet"
    if not files:
        return "it is empty"
    if layout == "megatron" and any(file.suffix == ".distcp" for file in files):
        return None if (path / "metadata.json").exists() else "it has no metadata.json"
    if layout == "deepspeed":
        if not any(file.name.endswith("model_states.pt") for file in files):
            return "it has no model states"
        ranks = {int(m[1]) for file in files if (m := re.search(r"zero_pp_rank_(\d+)_.*optim", file.name))}
        if len(ranks) != max(ranks, default=-1) + 1:
            return "a rank's optimizer states are missing"
    if not named and before and len(files) < sum(file.is_file() for file in before.rglob("*")):
        return f"it has fewer files than {before.name}"
    return None


def point_at(checkpoint: FoundCheckpoint) -> None:
    """Make a trainer that follows its own pointer resume from this checkpoint."""
    if checkpoint.layout in _POINTERS:
        text = str(checkpoint.step) if checkpoint.layout == "megatron" else checkpoint.path.name
        pointer = checkpoint.path.with_name(_POINTERS[checkpoint.layout])
        if not pointer.exists() or pointer.read_text(errors="replace").strip() != text:
            write_text(pointer, text)


def aliases(checkpoint: FoundCheckpoint) -> list[Path]:
    """Such as Lightning's `last.ckpt`: what lies beside it under a name that says "the newest"."""
    return sorted(
        path
        for path in checkpoint.path.parent.iterdir()
        if _ALIAS.fullmatch(path.name) and (path.suffix or path.is_symlink() or path.is_dir())
    )


def point_at_nothing(removed: FoundCheckpoint) -> None:
    if removed.layout in _POINTERS:
        removed.path.with_name(_POINTERS[removed.layout]).unlink(missing_ok=True)
