"""Finds recipes, and checks a stage's arguments against a recipe's schema."""

import contextlib
import logging
import types
import typing
from typing import Any

from pydantic import BaseModel, ValidationError

from campaign.base.errors import BadInput
from campaign.spec import values
from campaign.spec.document import bare_scalar
from campaign.spec.problems import Problems, advice, spelled
from campaign.spec.recipe import RECIPES, Recipe
from campaign.spec.spelling import shapes
from campaign.spec.stage import Stage
from campaign.spec.tree import Bare, Keys, is_blank, is_null, to_python
from campaign_providers.registry import PluginError

log = logging.getLogger(__name__)


def find_recipe(typed: str) -> tuple[str, Recipe]:
    """A recipe, with its name as it is registered."""
    name = spelled(typed, RECIPES.names())
    if name is None:
        raise BadInput(f"unknown recipe {typed}{advice(typed, RECIPES.names())}")
    try:
        return name, RECIPES.choose(name)
    except PluginError as error:
        raise BadInput(str(error)) from None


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
        arguments = find_recipe(stage.recipe)[1].arguments.model_validate(stage.arguments)
    except (BadInput, ValidationError) as error:  # a stored stage of another release
        log.debug("Cannot tell the last step of %s: %s", stage.name, error)
        return None
    steps = getattr(arguments, "steps", None)
    return steps if isinstance(steps, int) else None
