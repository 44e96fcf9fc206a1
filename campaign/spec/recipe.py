"""A recipe: a function stage with a schema, found through the `campaign.recipes` entry points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class RecipeInput:
    types: tuple[str, ...]  # the artifact types that it takes
    required: bool = True


@dataclass(frozen=True)
class Recipe:
    """The module that defines one must import without torch."""

    function: str  # `module:name`; every rank calls it with the stage's `with` as keyword arguments
    arguments: type[BaseModel]
    inputs: Mapping[str, RecipeInput] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)  # name to type; the first is the main one
    # From the validated arguments, the names under which outputs are stored, such as `checkpoint-729-hf`.
    artifact_names: Callable[[Any], Mapping[str, str]] = lambda arguments: {}
    # From the validated arguments and the names of the stage's inputs, what is wrong with the pair.
    objection: Callable[[Any, frozenset[str]], str | None] = lambda arguments, inputs: None
    keep: int | None = None  # how many of its checkpoints to keep, unless the stage says
    preload: tuple[str, ...] = ()  # modules that are safe to import before a fork; with any, it restarts warm
