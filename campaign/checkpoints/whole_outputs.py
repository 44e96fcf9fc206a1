"""Whether an output's own format shows that it was written to its end.

This matters only when the command did not exit cleanly. A plain file or folder can show no such thing.
"""

import json
import logging
from pathlib import Path

from campaign.artifacts.checksums import COMPLETE, file_names
from campaign.artifacts.types import Artifact, HFCheckpoint, Metrics, is_weights
from campaign.base.files import exists, files_under, is_file
from campaign.base.storage import retrying
from campaign.checkpoints.series import TEMPORARY_NAME
from campaign.checkpoints.truncation import states_its_length, visible_damage

log = logging.getLogger(__name__)


def looks_torn(output: Artifact) -> bool:
    """Whether a file of it is cut short, or is still under a temporary name."""
    unfinished = any(TEMPORARY_NAME.search(Path(name).name) for name in file_names(output.path))
    return unfinished or visible_damage(output.path, None) is not None


@retrying
def proves_itself_whole(output: Artifact, since: float) -> bool:
    """For an output that is in place. One that was last written before `since` is of an earlier step."""
    path = output.path
    names = file_names(path)
    if isinstance(output, HFCheckpoint):  # the trainer may write its logs and its state beside the weights
        names = [name for name in names if is_weights(Path(name))]
    if max((path / name).stat().st_mtime for name in names or ["."]) < since:
        return False
    if isinstance(output, Metrics):
        return isinstance(output.read(), dict | list)  # a bare number may have been cut short
    if looks_torn(output):
        return False
    if is_file(path):
        return states_its_length(path) or (path.suffix == ".json" and _read_json(path) is not None)
    if isinstance(output, HFCheckpoint):
        return _is_whole_model(path)
    return exists(path / COMPLETE) or exists(path / ".metadata")


def _is_whole_model(folder: Path) -> bool:
    """Every JSON file parses, and every shard of the weights is there and has its full length."""
    files = files_under(folder)
    texts = {file: _read_json(file) for file in files if file.suffix == ".json"}
    if None in texts.values():
        return False
    weights = {file for file in files if file.suffix in (".safetensors", ".bin")}
    indexed = {
        file.parent / str(name)
        for file, text in texts.items()
        if isinstance(text, dict) and isinstance(text.get("weight_map"), dict)
        for name in text["weight_map"].values()
    }
    shards = {file for file in weights if "-of-" in file.name}  # the index is written after the last
    return bool(weights) and shards <= indexed <= weights and all(map(states_its_length, weights))


def _read_json(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        log.debug("%s is not whole: %s", file, error)
        return None
