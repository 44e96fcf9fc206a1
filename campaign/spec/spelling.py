"""Brings a tree to one spelling and one shape, guided by a schema, so that layers can merge."""

import functools
import re
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel

from campaign.spec import values
from campaign.spec.keys import ProfileKeys, QueueKeys, StageKeys, StageSiteKeys
from campaign.spec.problems import Problems, advice, fold, nearest, spelled
from campaign.spec.section_keys import FAULT_WORDS
from campaign.spec.tree import Items, Keys, is_blank, is_null
from campaign.spec.written import Written

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class KeyShape(NamedTuple):
    """What a key holds: a `model`, a `map` or `list` of `inner`, or a `leaf`."""

    kind: str
    inner: Any = None


def shape_of(annotation: Any) -> KeyShape:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return shape_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        return shape_of(options[0]) if len(options) == 1 else KeyShape("leaf")
    if origin is dict:
        return KeyShape("map", shape_of(arguments[1]))
    if origin is list:
        return KeyShape("list", shape_of(arguments[0]))
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return KeyShape("model", annotation)
    return KeyShape("leaf")


@functools.cache
def shapes(model: type[BaseModel]) -> dict[str, KeyShape]:
    return {field.alias or name: shape_of(field.annotation) for name, field in model.model_fields.items()}


def respell(keys: Keys, model: type[Written], problems: Problems) -> Keys:
    """`keys` with each key in its own spelling, shorthands written out, and faulty parts left out."""
    known = shapes(model)
    result = Keys(keys.place)
    for typed, value in keys.items():
        place = keys.places[typed]
        name = typed if typed in known else spelled(typed, (*known, *model.synonyms))
        if name is None:
            problems.add(place, _unknown(typed, value, model))
            # Read on as if it were the likely key, so that one typo makes one message.
            name = nearest(typed, known, 0.75)
            if name is None or name in keys or name in result:
                continue
        name = model.synonyms.get(name, name)
        if name in result:
            problems.add(place, f"duplicate key: {name} is already given; remove one")
        elif known[name].kind == "leaf":
            result.put(name, value, place)
        elif not is_blank(value):  # a section whose lines are all commented out changes nothing
            shaped = _reshape(_gather(name, value, place), known[name], place, problems)
            result.put(name, shaped, place)
            if name == "env" and isinstance(shaped, Keys):
                _check_variables(shaped, problems)
    return result


def _unknown(typed: str, value: Any, model: type[Written]) -> str:
    if hint := spelled(typed, model.hints):
        return f"unknown key; {model.hints[hint]}"
    if is_blank(value) and re.search(r"[:=]", typed):
        return "unknown key; write `key: value`, with a space after the colon"
    if issubclass(model, ProfileKeys) and spelled(typed, shapes(StageKeys)):
        return "unknown key here; put it in a stage, or under defaults"
    if model is StageKeys and (name := spelled(typed, shapes(StageSiteKeys).keys() - {"name"})):
        return f"unknown key here; write site: {{{name}: ...}}"
    if model is StageKeys and isinstance(value, Keys) and {"command", "recipe", "function"} & set(value):
        return "unknown key; if it is a stage, indent it like the others"
    return "unknown key" + advice(typed, shapes(model))


def _gather(name: str, value: Any, place: str) -> Any:
    """Other ways in which people write particular sections."""
    if name == "env" and isinstance(value, Items) and all(isinstance(i, str) and "=" in i for i in value):
        variables = Keys(place)
        for item, item_place in zip(value, value.places, strict=True):
            variable, _, text = item.partition("=")
            variables.put(variable, text, item_place)
        return variables
    if name in ("after", "filesystems") and isinstance(value, str):
        words = re.findall(r"[^\s,;:]+", value)
        return Items(words, [place] * len(words))
    if name == "matrix" and isinstance(value, Keys):
        return _dotted(value, "", Keys(value.place))
    if name == "drill":
        return Items() if values.is_off(value) else _faults(value, place)
    return value


def _dotted(keys: Keys, prefix: str, flat: Keys) -> Keys:
    """`{with: {lr: [...]}}`, which is also what `--set` makes, as `{with.lr: [...]}`."""
    for name, value in keys.items():
        if isinstance(value, Keys) and value:
            _dotted(value, f"{prefix}{name}.", flat)
        else:
            flat.put(prefix + name, Items() if isinstance(value, Keys) else value, keys.places[name])
    return flat


def _faults(value: Any, place: str) -> Any:
    """Spread `{abort: [10, 20]}`, `{10: abort}` and `{steps: [10, 20]}` into one fault per step."""
    if is_null(value):
        return value
    faults = Items()
    items = value if isinstance(value, Items) else Items([value], [place])
    for item, item_place in zip(items, items.places, strict=True):
        spread = _spread(item) if isinstance(item, Keys) else [item]
        faults += spread
        faults.places += [item_place] * len(spread)
    return faults


def _spread(item: Keys) -> list[Keys]:
    step_keys = [typed for typed in item if fold(typed) in ("step", "steps", "at", "atstep", "atsteps")]
    named = [typed for typed in item if typed.isdecimal() or spelled(typed, FAULT_WORDS)]
    leads = step_keys[:1] or named
    faults = []
    for lead in leads:
        place = item.places[lead]
        for given in item[lead] if isinstance(item[lead], Items) else [item[lead]]:
            fault = item.without(*leads)
            fault.put("step", lead if lead.isdecimal() else given, place)
            if not step_keys:
                fault.put("fault", given if lead.isdecimal() else lead, place)
            faults.append(fault)
    return faults if leads else [item]


def _reshape(value: Any, shape: KeyShape, place: str, problems: Problems) -> Any:
    if shape.kind == "leaf":
        return value
    if is_null(value):
        return Keys(place) if shape.inner is QueueKeys and is_blank(value) else value
    if shape.kind == "list":
        items = value if isinstance(value, Items) else Items([value], [place])
        shaped = Items()
        for item, item_place in zip(items, items.places, strict=True):
            if is_null(item) and shape.inner.kind != "leaf":
                problems.add(item_place, "has no value")
            elif (result := _reshape(item, shape.inner, item_place, problems)) is not None:
                shaped.append(result)
                shaped.places.append(item_place)
        return shaped
    if shape.kind == "model" and not isinstance(value, Keys | Items):
        expanded = shape.inner.expand(value)
        if expanded is not None:
            return _written_out(expanded, place)
    if isinstance(value, Items) and not value:
        return Keys(place)
    if not isinstance(value, Keys):
        problems.add(place, f"expected a mapping{_example(shape)}, not {values.shown(value)}")
        return None
    if shape.kind == "model":
        return respell(value, shape.inner, problems)
    named = Keys(value.place)
    for name, item in value.items():
        if is_blank(item) and shape.inner.kind == "model" and shape.inner.inner.shorthand:
            problems.add(value.places[name], "has no value")
        else:
            named.put(name, _reshape(item, shape.inner, value.places[name], problems), value.places[name])
    return named


def _written_out(expanded: Mapping[str, Any], place: str) -> Keys:
    keys = Keys(place)
    keys.replaces = True
    for name, item in expanded.items():
        keys.put(name, item, place)
    return keys


def _example(shape: KeyShape) -> str:
    if shape.kind == "map":
        return " of names, as in `name: ...`"
    return f" with keys such as {', '.join(list(shapes(shape.inner))[:3])}"


def _check_variables(env: Keys, problems: Problems) -> None:
    for name in env:
        if not _VARIABLE.fullmatch(name):
            message = "a variable's name has letters, digits and _, and no digit in front; write NAME: value"
            problems.add(env.places[name], message)
