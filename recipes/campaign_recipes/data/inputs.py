"""Which files a recipe reads of each input. `campaign check` and the job both ask here."""

from collections.abc import Callable
from pathlib import Path

from campaign_recipes.catalog import VALIDATION, Common, Evaluate, Pretrain
from campaign_recipes.data.files import DataFile, Kind, find_files
from campaign_recipes.data.folders import Split


def input_files(
    arguments: Common, name: str, root: Path, validation: Path | None, say: Callable[[str], None]
) -> list[DataFile]:
    """Of the input `name`, at `root`. A training folder does not give the `validation` input's files."""
    kinds: tuple[Kind, ...] = (
        ("jsonl", "text", "npy", "bin") if isinstance(arguments, Pretrain) else ("jsonl",)
    )
    pattern = arguments.for_input(name).files
    if name == VALIDATION:
        return find_files(root, pattern, kinds, "validation", say)
    scored = input_files(arguments, VALIDATION, validation, None, lambda _: None) if validation else []
    held_out = {file.path.resolve() for file in scored}
    split: Split = "test" if isinstance(arguments, Evaluate) else "train"
    files = find_files(root, pattern, kinds, split, say, held_out)
    if shared := [file.path for file in files if file.path.resolve() in held_out]:
        say(f"warning: {shared[0]} is in both {name} and {VALIDATION}, so the scores are of training data")
    return files
