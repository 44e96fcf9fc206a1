"""The types of artifact that stages exchange."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, ClassVar

from campaign.base.files import exists, is_file, is_folder
from campaign.base.storage import retrying

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".msgpack", ".h5"}


def is_weights(file: PurePath) -> bool:
    """Going by its name. Trainer pickles its arguments beside every export."""
    return file.suffix in _WEIGHTS and file.name != "training_args.bin"


@dataclass(frozen=True)
class Artifact:
    """A committed output. It can stand wherever a path can."""

    type: ClassVar[str]  # its name in a campaign file, such as `hf-checkpoint`

    path: Path  # of the file or folder
    stage: str | None = None  # that made it
    step: int | None = None  # the training step that it is from, if that is known

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.name

    @retrying
    def flaw(self) -> str | None:
        """Why what lies at the path is not an artifact of this type, if it is not."""
        if not exists(self.path):
            return "does not exist"
        if is_folder(self.path) and not any(self.path.iterdir()):
            return "is an empty folder"
        return self._type_flaw()

    def _type_flaw(self) -> str | None:
        return None


class File(Artifact):
    """A single file, of any contents."""

    type = "file"

    def _type_flaw(self) -> str | None:
        return None if is_file(self.path) else "is not a file"


class Directory(Artifact):
    """A folder that is not empty."""

    type = "directory"

    def _type_flaw(self) -> str | None:
        return None if is_folder(self.path) else "is not a folder"


class Dataset(Artifact):
    """A file or a folder of training data."""

    type = "dataset"


class Metrics(File):
    """A JSON file."""

    type = "metrics"

    def read(self) -> Any:
        """The parsed JSON."""
        return json.loads(self.path.read_bytes())

    def _type_flaw(self) -> str | None:
        try:
            self.read()
        except IsADirectoryError:
            return "is a folder, not a JSON file"
        except ValueError as error:
            return f"is not valid JSON ({error})"
        return None


class DCPCheckpoint(Directory):
    """A trainer's resumable state, such as a `torch.distributed.checkpoint` folder."""

    type = "dcp-checkpoint"


class HFCheckpoint(Directory):
    """A model or adapter that `from_pretrained` opens."""

    type = "hf-checkpoint"

    def _type_flaw(self) -> str | None:
        if not any(is_file(self.path / name) for name in ("config.json", "adapter_config.json")):
            return "has no config.json"
        if not any(map(is_weights, self.path.iterdir())):
            return "has no weights file, such as model.safetensors"
        return None


TYPES: dict[str, type[Artifact]] = {
    kind.type: kind for kind in (DCPCheckpoint, HFCheckpoint, Dataset, Metrics, File, Directory)
}
