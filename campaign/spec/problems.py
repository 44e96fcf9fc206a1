"""Gathers what is wrong with an input, so that the user hears all of it at once."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from campaign.base.errors import BadInput
from campaign.spec.tree import Keys, locate

_MOST_SHOWN = 20
_MOST_CHOICES = 30
_SEPARATORS = re.compile(r"[-_\s]")

M = TypeVar("M", bound=BaseModel)


class Problems:
    """Collects faults in the user's input, each with its place, and raises them as one `BadInput`."""

    def __init__(self) -> None:
        self._found: dict[str, None] = {}  # a fault in `defaults` is met once per stage, and told once
        self.count = 0

    def add(self, place: str, message: str) -> None:
        self.count += 1
        self._found[f"{place}: {message}"] = None
        if len(self._found) > _MOST_SHOWN:
            raise BadInput("\n".join([*list(self._found)[:_MOST_SHOWN], "... and more"]))

    def check(self) -> None:
        if self._found:
            raise BadInput("\n".join(sorted(self._found, key=_line)))

    def validate(self, model: type[M], keys: Keys, data: object = None) -> M | None:
        """`keys`, or `data` made from them, as a `model`; None after noting why not."""
        try:
            return model.model_validate(keys if data is None else data)
        except ValidationError as error:
            for detail in error.errors(include_url=False):
                message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
                if detail["type"] == "missing":
                    message = "is required"
                elif detail["type"] == "extra_forbidden":
                    message = "unknown key"
                elif detail["type"] != "value_error":
                    message += f", not {detail['input']!r:.60}"
                self.add(locate(keys, detail["loc"]), message)
            return None


def _line(problem: str) -> float:
    found = re.match(r"(?!--set).*?:(\d+): ", problem)
    return int(found[1]) if found else math.inf


def fold(word: str) -> str:
    """The form in which spellings compare: `Ranks-Per-Node` is `ranks_per_node`."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", word)).lower()


def spelled(word: str, choices: Iterable[str]) -> str | None:
    """The one choice that `word` spells, whatever its case and separators."""
    choices = list(choices)
    if word in choices:
        return word
    folded = fold(word)
    matches = [choice for choice in choices if fold(choice) == folded]
    return matches[0] if len(matches) == 1 else None


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str | None:
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:200], lowered, n=1, cutoff=cutoff)
    return lowered[close[0]] if close else None


def listing(choices: Iterable[str]) -> str:
    names = list(choices)
    return ", ".join(names[:_MOST_CHOICES]) + (", ..." if len(names) > _MOST_CHOICES else "")


def advice(word: str, choices: Iterable[str]) -> str:
    """The end of a message: the likely intent, or else the choices."""
    names = list(choices)
    if close := nearest(word, names):
        return f"; did you mean {close}?"
    return f"; choose from {listing(names)}" if names else ""
