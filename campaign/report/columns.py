"""Which columns of a table hold the step, the loss and the gradient norm, and how to read their cells."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from campaign.spec.problems import advice, listing, spelled

_STEPS = (
    "globalstep",
    "step",
    "steps",
    "iteration",
    "iterations",
    "iter",
    "iters",
    "updates",
    "update",
    "it",
)
_PLAIN = {"loss", "losses", "train", "training", "lm", "total", "mean", "avg", "value", "metrics", "nats"}
_OTHER = re.compile(r"e?val(?!ue).*|test|dev|aux|z|scale|scaler?|scaling|best|min|max|weight|coeff?")
_EMPTY = ("", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none", "<na>", "\\n", "?", ".")
_NUMBER = re.compile(r"[-+]?(?:[\d.,]*\d[.,]?(?:e[-+]?\d+)?|nan|inf|infinity)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0*)?")


class NoColumn(ValueError):
    """No column holds a loss, so this may not be the table."""


@dataclass(frozen=True)
class Choice:
    """The columns that the user named."""

    loss: str | None = None
    step: str | None = None


def is_number(cell: str) -> bool:
    return cell.isdecimal() or bool(_NUMBER.fullmatch(_bare(cell)))


def cell_value(cell: str) -> float | None:
    """With a decimal point or a decimal comma; None for an empty cell."""
    text = _bare(cell)
    if text in _EMPTY:
        return None
    if text in ("#num!", "#div/0!", "-nan(ind)"):
        return math.nan
    if "," in text:  # of two kinds of mark, the last is the decimal one
        text = (
            text.replace(",", "")
            if text.rfind(".") > text.rfind(",")
            else text.replace(".", "").replace(",", ".")
        )
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{cell.strip()!r:.40} is not a number") from None


def _step(cell: str) -> int | None:
    text = _bare(cell)
    if grouped := _GROUPED.fullmatch(text):  # a step is whole, so 1.200 is twelve hundred
        text = text.replace(grouped[1], "")
    number = cell_value(text)
    if number is not None and not number.is_integer():
        raise ValueError(f"the step {cell.strip()!r:.40} is not a whole number; see --step-column")
    return None if number is None else int(number)


def _bare(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u221e", "inf")
    return re.sub(r"^(?:=(?=\")|tensor\()|[\s'\"\u2019\u200b\ufeff]|\)$", "", cell.lower())


@dataclass(frozen=True)
class Columns:
    """The positions of the chosen columns."""

    step: int | None
    loss: int
    norm: int | None

    @property
    def key(self) -> int:
        """The column that every row of data fills."""
        return self.loss if self.step is None else self.step

    def row(self, cells: Sequence[str]) -> tuple[int | None, float | None, float | None]:
        step, loss, norm = (
            "" if at is None or at >= len(cells) else cells[at] for at in (self.step, self.loss, self.norm)
        )
        return _step(step), cell_value(loss), cell_value(norm)


def _words(name: str) -> list[str]:
    """W&B names a column `RUN - METRIC`, and the run's name says nothing about the metric."""
    metric = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name).rpartition(" - ")[2])
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=loss)", " ", metric.lower()))


def _loss_rank(name: str) -> int | None:
    """How likely the column is the training loss: 0 is likeliest, and None is not at all."""
    words = _words(name)
    if words == ["value"]:  # TensorBoard's export
        return 3
    if not {"loss", "losses"} & set(words) or any(map(_OTHER.fullmatch, words)) or "step" in words[:-1]:
        return None
    if words == ["loss"]:
        return 0
    return 1 if set(words) <= _PLAIN | {"step"} else 2


def _step_rank(name: str) -> int | None:
    """The trainer's own count comes before W&B's, which counts calls to its logger."""
    word = "".join(
        w
        for w in _words(name)
        if w not in ("train", "trainer", "training", "num", "number", "no", "optimizer")
    )
    if word not in _STEPS or " - " in name:
        return None
    return 2 * _STEPS.index(word) + (1 if name.startswith("_") else 0)


def _norm_rank(name: str) -> int | None:
    words = _words(name)
    is_norm = re.search(r"grad(ient)?norm|gnorm", "".join(words)) and not any(map(_OTHER.fullmatch, words))
    return len(words) if is_norm else None


def is_loss_or_step(name: str, choice: Choice) -> bool:
    named = choice.loss and spelled(choice.loss, [name])
    return bool(named) or _loss_rank(name) is not None or _step_rank(name) is not None


def _best(names: Sequence[str], rank: Callable[[str], int | None]) -> list[int]:
    ranks = {index: found for index, name in enumerate(names) if (found := rank(name)) is not None}
    return [index for index, found in ranks.items() if found == min(ranks.values())]


def _named(name: str, names: Sequence[str], option: str) -> int:
    found = spelled(name, names)
    if found is None:
        raise NoColumn(f"{option} {name}: there is no such column{advice(name, names)}")
    return names.index(found)


def find_columns(names: Sequence[str], choice: Choice) -> Columns:
    losses = [_named(choice.loss, names, "--column")] if choice.loss else _best(names, _loss_rank)
    if not losses:
        raise NoColumn(f"no column is a training loss; choose one with --column, among {listing(names)}")
    if len(losses) > 1:
        choices = listing(repr(names[index]) for index in losses)
        raise ValueError(f"several columns may be the loss; choose one with --column, among {choices}")
    if (
        _words(names[losses[0]]) == ["value"]
        and not choice.loss
        and {"tag", "metric", "key"} & {n.lower() for n in names}
    ):
        raise ValueError("its rows may mix several metrics; keep only the loss's, and pass --column value")
    steps = [_named(choice.step, names, "--step-column")] if choice.step else _best(names, _step_rank)
    run = names[losses[0]].rpartition(" - ")[0]
    norms = _best([name if name.rpartition(" - ")[0] == run else "" for name in names], _norm_rank)
    return Columns(steps[0] if steps else None, losses[0], norms[0] if len(norms) == 1 else None)
