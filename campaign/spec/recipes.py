"""Finds recipes, and checks a stage's arguments against a recipe's schema."""

import contextlib
import functools
import types
import typing
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import BaseModel, ValidationError

from campaign.base.errors import BadInput
from campaign.spec import values
from campaign.spec.document import bare_scalar
from campaign.spec.problems import Problems, advice, spelled
from campaign.spec.recipe import Recipe
from campaign.spec.spelling import shapes
from campaign.spec.stage import Stage
from campaign.spec.tree import Bare, Keys, is_blank, is_null, to_python

GROUP = "campaign.recipes"


@functools.cache
def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def find_recipe(typed: str) -> tuple[str, Recipe]:
    """A recipe, with its name as it is registered."""
    name = spelled(typed, installed())
    if name is None:
        raise BadInput(f"unknown recipe {typed}{advice(typed, sorted(installed()))}")
    point = installed()[name]
    try:
        recipe = point.load()
    except Exception as error:  # another package's code
        raise BadInput(f"the recipe {name} does not load from {point.value}: {error}") from None
    if not isinstance(recipe, Recipe):
        raise BadInput(f"the entry point {point.value} is not a Recipe")
    return name, recipe


def respell_arguments(given: Keys, schema: type[BaseModel], problems: Problems) -> Keys:
    """`given` under the schema's own spellings, at every depth, without the keys that it lacks."""
    known = shapes(schema)
    annotations = {field.alias or name: field.annotation for name, field in schema.model_fields.items()}
    arguments = Keys(given.place)
    for typed, value in given.items():
        name = spelled(typed, known)
        if name is None and schema.model_config.get("extra") != "allow":
            problems.add(given.places[typed], f"unknown key{advice(typed, known)}")
            continue
        if name and known[name].kind == "model" and isinstance(value, Keys):
            value = respell_arguments(value, known[name].inner, problems)
        elif name:
            if is_null(value) and not is_blank(value) and type(None) not in _options(annotations[name]):
                continue  # null asks for the default
            value = _as_meant(value, annotations[name])
        arguments.put(name or typed, value, given.places[typed])
    return arguments


def _options(annotation: Any) -> list[Any]:
    """The types and literal values that an annotation allows."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Literal):
        return [option for argument in arguments for option in _options(argument)]
    return _options(arguments[0]) if origin is typing.Annotated else [annotation]


def _as_meant(value: Any, annotation: Any) -> Any:
    """Read `1e3`, `"0.1"`, `yes` and `BF16` as their field means them, however strict the schema is."""
    options = _options(annotation)
    if isinstance(value, str):
        if str in options:
            return value
        if keyword := spelled(value, [option for option in options if isinstance(option, str)]):
            return keyword
        if int in options or float in options:
            value = bare_scalar(value.strip() or '""')
    plain = to_python(value)
    if bool in options and isinstance(plain, str | int):
        with contextlib.suppress(ValueError):
            return values.flag(value)
    if isinstance(plain, float) and plain.is_integer() and int in options and float not in options:
        return int(plain)
    if isinstance(value, Bare) and plain is not None and options in ([str], [str, type(None)]):
        return value.text
    return value


def last_step(stage: Stage) -> int | None:
    """The step at which a recipe's training ends, where that is known."""
    if stage.recipe is None:
        return None
    try:
        steps: Any = getattr(
            find_recipe(stage.recipe)[1].arguments.model_validate(stage.arguments), "steps", None
        )
    except (BadInput, ValidationError):  # a stored stage of another release
        return None
    return steps if isinstance(steps, int) else None
