"""Reads a stage's `matrix`: the combinations of its values, and the name of each."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from campaign.spec import values
from campaign.spec.keys import StageKeys
from campaign.spec.layers import override_stage, without_stage_name
from campaign.spec.problems import Problems, fold, spelled
from campaign.spec.spelling import shapes
from campaign.spec.tree import MAX_DEPTH, Items, Keys, is_blank, is_null, to_python

MOST_VARIANTS = 256  # of one stage

_LONGEST_VALUE, _LONGEST_LABEL = 24, 64
_NUMBER = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?")
_SHARED = ("matrix", "budget", "main_output")  # these are the sweep's, and not one variant's


class Combination(NamedTuple):
    settings: dict[str, str]  # each of the matrix's keys with its value, as text
    keys: Keys  # the stage's own keys, with those values


class _Axis(NamedTuple):
    path: list[str]
    options: dict[str, tuple[Any, str]]  # by its text: each value and its place


def combinations(name: str, stage: Keys, problems: Problems) -> list[Combination]:
    """One with no settings for a stage without a matrix, and none if the matrix is at fault."""
    matrix, rest, before = stage.section("matrix"), stage.without("matrix"), problems.count
    axes: dict[str, _Axis] = {}
    for typed, given in matrix.items():
        if is_null(given) and not is_blank(given):
            continue
        try:
            axis = _axis(name, typed, given, matrix.places[typed], rest)
            if twin := next((key for key in axes if _overlap(axes[key].path, axis.path)), None):
                raise ValueError(f"{twin} sets the same key; remove one")
            axes[".".join(axis.path)] = axis
        except ValueError as error:
            problems.add(matrix.places[typed], str(error))
    if (count := math.prod(len(axis.options) for axis in axes.values())) > MOST_VARIANTS:
        problems.add(stage.places["matrix"], too_many(count))
    if problems.count > before:
        return []
    found = []
    for texts in itertools.product(*(axis.options for axis in axes.values())):
        keys = rest
        for axis, text in zip(axes.values(), texts, strict=True):
            keys = override_stage(keys, axis.path, *axis.options[text], problems)
        found.append(Combination(dict(zip(axes, texts, strict=True)), keys))
    return found if problems.count == before else []


def too_many(count: int) -> str:
    shown = f"{count:,}" if count < 10**12 else "over a trillion"
    return f"makes {shown} variants, and a stage may have {MOST_VARIANTS}"


def _axis(name: str, typed: str, given: Any, place: str, stage: Keys) -> _Axis:
    path = without_stage_name(typed.strip().split("."), name)
    if not all(path) or len(path) > MAX_DEPTH:
        raise ValueError("expected a key as for --set, such as with.lr or env.LR")
    known = spelled(path[0], (*shapes(StageKeys), *StageKeys.synonyms))
    if known is None and len(path) == 1:
        raise ValueError(f"is not a key of a stage; write with.{typed} or, for a command, env.{typed}")
    path[0] = StageKeys.synonyms.get(known or "", known or path[0])
    if path[0] in _SHARED:
        raise ValueError(f"{path[0]} is the same for all variants; set it on the stage")
    if (override := _place_of(stage, path)).startswith("--set"):
        raise ValueError(f"{override} would have no effect; write --set '{name}.matrix.{typed}=[VALUE]'")
    items = given if isinstance(given, Items) else Items([given], [place])
    if not items or any(map(is_blank, items)):
        raise ValueError("needs a list of values, such as [1e-5, 2e-5]")
    options: dict[str, tuple[Any, str]] = {}
    for item, item_place in zip(items, items.places, strict=True):
        text = _as_text(item, as_typed=path[0] == "env")
        if text in options:
            raise ValueError(f"has the value {text:.60} twice; remove one")
        options[text] = item, item_place
    return _Axis(path, options)


def _place_of(stage: Keys, path: list[str]) -> str:
    """Where the stage's own value for this key was written; empty if it has none."""
    for part in path[:-1]:
        stage = stage.section(spelled(part, stage) or part)
    return stage.places.get(spelled(path[-1], stage) or "", "")


def _overlap(one: list[str], other: list[str]) -> bool:
    same = str if one[0] == "env" else fold
    return all(same(a) == same(b) for a, b in zip(one, other, strict=False))


def _as_text(value: Any, as_typed: bool) -> str:
    """`1e-5` and `0.00001` give one text, except in a variable, which is what was typed."""
    plain = to_python(value, as_text=as_typed)
    if isinstance(plain, str):
        return values.text(plain)
    if isinstance(plain, float) and plain.is_integer() and abs(plain) < 1e15:
        plain = int(plain)
    return json.dumps(plain, sort_keys=True, ensure_ascii=False, default=str)


def variant_name(stage: str, variant: Mapping[str, Mapping[str, str]]) -> str:
    """Such as `tune@lr-1e-05_rank-8`. It depends on the variant's own values alone, and on no order.

    The label has letters, digits, `_` and `-`. A hash stands for whatever that cannot spell.
    """
    pairs = [pair for sweep in sorted(variant) for pair in sorted(variant[sweep].items())]
    texts = [text.replace(".", "p") if _NUMBER.fullmatch(text) else text for _, text in pairs]
    words = [re.sub(r"[^A-Za-z0-9_-]+", "-", text)[-_LONGEST_VALUE:] for text in texts]
    is_whole = words == texts and all(words) and (len(words) == 1 or "_" not in "".join(words))
    label = "_".join(
        f"{_short_key(key)}-{word if word == text else word.strip('-')}"
        for (key, _), word, text in zip(pairs, words, texts, strict=True)
    )
    if not is_whole or len(label) > _LONGEST_LABEL:
        digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:6]
        label = f"{label[: _LONGEST_LABEL - 7].rstrip('-_')}-{digest}"
    return f"{stage}@{label}"


def _short_key(key: str) -> str:
    """Its last word, unless `STAGE@LABEL` would then read as a checkpoint."""
    parts = key.lower().removesuffix(".from").split(".")
    is_taken = parts[-1] in ("step", "every", "checkpoint")
    return values.safe_name("-".join(parts[-2:]) if is_taken else parts[-1]) or "key"
