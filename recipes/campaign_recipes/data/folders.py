"""Which files of a folder are its data, and which of those belong to the wanted split."""

import json
import logging
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign_recipes.data import formats

log = logging.getLogger(__name__)

Split = Literal["train", "validation", "test"]

_NOT_DATA = re.compile(
    r"(readme|license|licence|dataset_infos?|dataset_dict|manifest|meta|metadata)(\.\w+)?", re.IGNORECASE
)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_STAND_INS = {"train": "train", "validation": "test", "test": "validation"}


def data_paths(
    root: Path,
    pattern: str | None,
    kinds: tuple[formats.Kind, ...],
    split: Split,
    say: Callable[[str], None],
    held_out: Collection[Path],
) -> list[Path]:
    """Those in `held_out`, which are resolved paths, are left out unless nothing else is there."""
    if pattern:
        return sorted(path for path in root.glob(pattern) if path.is_file())
    paths = [path for path in _visible(root) if _is_data(path, kinds)]
    # Campaign files rely on a folder of JSONL, text and raw tokens being read whole, except for validation.
    from_hub = any(part.startswith("datasets--") for part in root.parts)
    whole = split != "validation" and not from_hub and not any(map(_is_published_form, paths))
    listed = {} if whole else _default_subset(root)
    paths = [path for path in paths if path in listed] or paths
    if 0 < len(rest := [path for path in paths if path.resolve() not in held_out]) < len(paths):
        say(f"{root}: the validation input's files are left out")
        paths = rest
    splits = _by_split(root, paths, listed)
    if len(splits) < 2:
        if (only := next(iter(splits), None)) and (only == "train") != (split == "train"):
            say(f"warning: {root} has only {only} files, which are read in the place of {split} files")
        return paths if whole else _one_split(root, paths)
    names = " and ".join(sorted(name or "other" for name in splits))
    if whole:
        say(f"warning: {root} has {names} files, and all are read; pick some with `files`")
        return paths
    chosen = split if split in splits else _STAND_INS[split]
    if chosen not in splits or None in splits:
        raise BadInput(f"{root} has {names} files: pick the ones to read with `files`")
    say(f"{root} has {names} files; reading the {chosen} split (see `files`)")
    return _one_split(root, splits[chosen])


def _one_split(root: Path, paths: list[Path]) -> list[Path]:
    """Refuses splits such as `train_sft` and `train_gen` together, going by the names that datasets gives."""
    shards = ((path, re.match(r"(.+)-\d{5}-of-\d{5}", path.name)) for path in paths)
    named = {path.parent.name if shard[1] == "data" else shard[1] for path, shard in shards if shard}
    if len(names := sorted(name for name in named if name.partition("_")[0] in _SPLIT_WORDS)) > 1:
        raise BadInput(f"{root} has the splits {' and '.join(names)}: pick the ones to read with `files`")
    return paths


def _visible(root: Path) -> list[Path]:
    names = []
    for folder, folders, files in os.walk(root, followlinks=True, onerror=_fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if {"state.json", "dataset_info.json"} <= set(files) and any(f.endswith(".arrow") for f in files):
            files = _saved_by_datasets(Path(folder, "state.json"))
        names += [os.path.relpath(Path(folder, name), root) for name in files if not name.startswith(".")]
    return [root / name for name in sorted(names)]


def _fail(error: OSError) -> None:
    raise error


def _saved_by_datasets(state: Path) -> list[str]:
    """The files of a `save_to_disk`. Other Arrow files beside them are the caches of later `map` calls."""
    try:
        return [entry["filename"] for entry in json.loads(read_text(state))["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{state} does not list the data set's files: {error!r}") from None


def _is_data(path: Path, kinds: tuple[formats.Kind, ...]) -> bool:
    if _NOT_DATA.fullmatch(path.name):
        return False
    if path.name.endswith(".csv.gz") and path.with_name(path.name.removesuffix("csv.gz") + "npy").exists():
        return False  # Dolma's list of the documents in a token file
    kind = formats.named_kind(path)
    # An archive is listed so that it is refused: leaving it out would train on part of the data.
    return kind in kinds or (not kind and path.suffix.lower() in (*formats.COMPRESSED, *formats.ARCHIVES))


def _is_published_form(path: Path) -> bool:
    """A table, a compressed file or one of llm.c's shards, which come with their splits side by side."""
    return formats.needs_conversion(path) or bool(re.search(r"_(train|val)_\d{6}\.bin$", path.name))


def _by_split(root: Path, paths: list[Path], listed: dict[Path, str]) -> dict[str | None, list[Path]]:
    """The split under which the card lists a file counts first, and then the words of its path."""
    splits: dict[str | None, list[Path]] = {}
    for path in paths:
        words = re.findall("[a-z]+", f"{listed.get(path, '')} {path.relative_to(root)}".lower())
        splits.setdefault(next(filter(None, map(_SPLIT_WORDS.get, words)), None), []).append(path)
    return splits


def _default_subset(root: Path) -> dict[Path, str]:
    """The files that a data set's card gives to its default subset, with their splits. Subsets overlap."""
    subsets = _card_subsets(root / "README.md")
    chosen = [each for each in subsets if each.get("default") or each.get("config_name") == "default"]
    if len(subsets) > 1 and not chosen:
        names = ", ".join(str(each.get("config_name")) for each in subsets[:8])
        raise BadInput(f"{root} has the subsets {names}: name the folder of one, or pick with `files`")
    listed: dict[Path, str] = {}
    for subset in (chosen or subsets)[:1]:
        folder = root / str(subset.get("data_dir") or "")
        for split, pattern in _patterns(subset.get("data_files"), "") or [("", "**/*")]:
            # pathlib takes `**` only as a whole part of the path.
            pattern = re.sub(r"\*\*(?!/)", "**/*", pattern)
            listed |= dict.fromkeys(
                folder.glob(re.sub(r"(?<=[^/])\*\*/", "*/**/", pattern).lstrip("/")), split
            )
    return listed


def _card_subsets(card: Path) -> list[dict[str, Any]]:
    header = re.match(r"---\n(.*?)\n---", read_text(card), re.DOTALL) if card.is_file() else None
    try:
        return [dict(each) for each in YAML(typ="safe").load(header[1])["configs"]] if header else []
    except (YAMLError, KeyError, TypeError, ValueError) as error:
        log.debug("%s lists no subsets: %r", card, error)
        return []


def _patterns(listed: Any, split: str) -> list[tuple[str, str]]:
    """Each glob of a card's `data_files`, after the name of its split."""
    if isinstance(listed, list):
        return [pair for each in listed for pair in _patterns(each, split)]
    if isinstance(listed, dict):
        return _patterns(listed.get("path"), str(listed.get("split", "")))
    return [(split, str(listed))] if listed else []
