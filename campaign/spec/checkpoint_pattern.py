"""Reads `checkpoints.pattern` and `checkpoints.marker`: globs in which `{step}` stands for the step."""

import fnmatch
import functools
import re
from dataclasses import dataclass

ANY_FOLDERS = "**"
COPIES_KEPT = 2  # of a checkpoint that is overwritten, unless `checkpoints.keep` is set

_STEP = re.compile(r"\{step(?::0?\d*d?)?\}")  # also as it stands in the script, such as {step:08d}
_WILDCARD = re.compile(r"(\*|\?|\[!?\]?[^\]]*\])")
_EXAMPLE = '"ckpt_{step}.pt"'


@dataclass(frozen=True)
class CheckpointPattern:
    """The parts of a path in the checkpoint folder."""

    parts: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "CheckpointPattern":
        """Raises ValueError with what is wrong."""
        _check_spelling(text)
        parts = tuple(part for part in text.split("/") if part not in ("", "."))
        if text.startswith(("/", "~")) or ".." in parts or not parts:
            raise ValueError(
                f"must lie inside the checkpoint folder, such as {_EXAMPLE}; checkpoints.path names that"
            )
        if parts[-1] == ANY_FOLDERS or not text.strip("*?/."):
            raise ValueError(f"would match logs too; name the checkpoint, such as {_EXAMPLE}")
        return cls(parts)

    @property
    def step_part(self) -> int | None:
        """The place of the first part with the step, which is the checkpoint. None if it is overwritten."""
        return next((place for place, part in enumerate(self.parts) if has_step(part)), None)

    @property
    def is_one_name(self) -> bool:
        return not any(_WILDCARD.search(part) or has_step(part) for part in self.parts)


def check_marker(text: str) -> str:
    """Raises ValueError with what is wrong."""
    _check_spelling(text)
    if text.startswith(("/", "~")) or not {"", ".", ".."}.isdisjoint(text.split("/")):
        raise ValueError("must name a file in a checkpoint or beside it, such as DONE")
    return text


def _check_spelling(text: str) -> None:
    rest = _STEP.sub("", text)
    if "$" in rest:
        raise ValueError("variables are not expanded here; write the path from the checkpoint folder on")
    if odd := re.search(r"\{[^{}]*\}?|\}|%\d*d", rest):
        raise ValueError(f"cannot read {odd[0]}: write {{step}} for the step, and * for anything else")
    if "\\" in rest or "(" in rest:
        raise ValueError(f"is a glob with / between folders, not a regular expression; such as {_EXAMPLE}")
    if "[" in _WILDCARD.sub("", rest):
        raise ValueError("has a [ without its ]")


def has_step(text: str) -> bool:
    return bool(_STEP.search(text))


@functools.cache
def name_matcher(part: str) -> re.Pattern[str]:
    """For one part's whole name. Each group is a step. As in a shell, a wildcard matches no hidden name."""
    pieces = ("".join(map(_translate, _WILDCARD.split(piece))) for piece in _STEP.split(part))
    return re.compile(
        ("" if part.startswith(".") else r"(?!\.)") + r"(?<![0-9])([0-9]+)(?![0-9])".join(pieces)
    )


def _translate(piece: str) -> str:
    if piece == "*":
        return ".*?"  # as short as can be, so that `*{step}*` takes the first number
    return fnmatch.translate(piece)[: -len(r"\Z")]
