"""The types with which a framework describes itself."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from campaign.base.disk import remove, write_text
from campaign.base.files import read_if_there


@dataclass(frozen=True)
class Completeness:
    """Whether the trainer has finished writing a checkpoint."""

    seal: Path  # what the trainer writes last; it changes when the checkpoint is written again
    flaw: str | None = None  # why it is not whole, such as "it has no weights"
    model_only: bool = False  # another stage can start from it, but its own trainer cannot resume from it


class CheckpointLayout(ABC):
    """How a framework names its checkpoints, and how to tell a whole one from a torn one.

    A torn checkpoint is moved aside, so a method must let every `OSError` but "not found" propagate.
    `Path.exists`, `is_file` and `glob` hide some: use `exists`, `names_in` and `files_under` instead.
    """

    name_pattern: str  # a regular expression for the whole name; its first group is the step
    single_file = False  # a checkpoint may be a file, and not only a folder
    free_names = False  # a folder that `recognises` accepts may have any name with the step as last number
    shared_name = False  # other folders are named so too, so it counts only if `recognises` accepts it
    artifact_type = "dcp-checkpoint"
    pointer_name: str | None = None  # the file, beside the checkpoints, that tells the trainer which to load

    def recognises(self, names: frozenset[str]) -> bool:
        """Whether a folder with these entries is this framework's. Asked where its name does not tell."""
        return False

    def step_of(self, path: Path, number: int) -> int:
        """The step of a folder with a free name, whose last number is `number`."""
        return number

    @abstractmethod
    def judge(self, path: Path, step: int, previous: Path | None) -> Completeness:
        """Look at names and small text files only. `previous` is the last whole one of the same series."""

    def pointer_text(self, path: Path, step: int) -> str:
        """What the pointer file must hold for the trainer to load this checkpoint."""
        return path.name

    def point_at(self, path: Path, step: int) -> None:
        """Make a trainer that looks for its newest checkpoint by itself find this one."""
        if self.pointer_name:
            pointer, text = path.with_name(self.pointer_name), self.pointer_text(path, step)
            if (read_if_there(pointer) or "").strip() != text:
                write_text(pointer, text)

    def point_at_nothing(self, path: Path) -> None:
        """Called when the checkpoint at `path` has been set aside, and none is left."""
        if self.pointer_name:
            remove(path.with_name(self.pointer_name))


@dataclass(frozen=True)
class StepLine:
    """A line that the framework prints for a training step."""

    hint: str  # plain ASCII text in every such line; only lines that hold it are searched
    pattern: str  # a regular expression with the group `step`, and any of `loss`, `grad_norm` and `total`

    def __post_init__(self) -> None:
        if not self.hint or not self.hint.isascii() or not self.hint.isprintable():
            raise ValueError(f"a step line's hint must be printable ASCII text, not {self.hint!r}")
        if "step" not in re.compile(self.pattern).groupindex:
            raise ValueError(f"the pattern {self.pattern!r} has no group named step")


@dataclass(frozen=True)
class Adapter:
    """Code that runs inside the trainer, with only the standard library and its framework."""

    path: Path  # a file or a package with `install(module, job)`, which is loaded by this path
    modules: tuple[str, ...]  # `install` is called with each of these, once the trainer has imported it
    preload: tuple[str, ...] = ()  # safe to import before a fork; a warm parent takes those that were used
    # A regular expression for the scripts whose saves it can order. A forecast goes by it before a run.
    saves_for: str | None = None
    saves_on_failure: bool = False  # with `checkpoints.on_failure: true`; for the forecast too


@dataclass(frozen=True)
class Framework:
    """What an entry point of `campaign.frameworks` names. The entry point's name is the layout's name."""

    layout: CheckpointLayout | None = None
    step_lines: tuple[StepLine, ...] = ()  # tried before the general reader
    summary_hints: tuple[str, ...] = ()  # text that marks a loss as the whole run's, and not one step's
    adapter: Adapter | None = None
