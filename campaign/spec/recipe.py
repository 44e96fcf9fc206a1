"""A recipe: a function stage with a schema, found through the `campaign.recipes` entry points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from campaign_providers.registry import Registry

# From the validated arguments and the names of the stage's inputs, what is wrong with the pair, if anything.
InputCheck = Callable[[Any, frozenset[str]], str | None]


@dataclass(frozen=True)
class RecipeInput:
    """One input of a recipe."""

    types: tuple[str, ...]  # the artifact types that it takes
    required: bool = True


@dataclass(frozen=True)
class Recipe:
    """The object that an entry point in `campaign.recipes` names. Its module must import without torch."""

    function: str  # `module:name`; every rank calls it with the stage's `with` as keyword arguments
    arguments: type[BaseModel]
    inputs: Mapping[str, RecipeInput] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)  # name to type; the first is the main one
    # From the validated arguments, the names under which outputs are stored, such as `checkpoint-729-hf`.
    artifact_names: Callable[[Any], Mapping[str, str]] = lambda arguments: {}
    objection: InputCheck = lambda arguments, inputs: None  # the earlier name of `check_inputs`
    keep: int | None = None  # how many of its checkpoints to keep, unless the stage says
    preload: tuple[str, ...] = ()  # modules that are safe to import before a fork; with any, it restarts warm
    check_inputs: InputCheck = lambda arguments, inputs: None
    guard_kind: Literal["auto", "loss", "policy"] = "auto"  # `guard.kind`, unless the stage says
    uses_campaign_train: bool = False  # has no effect, since a trainer says what it can do


RECIPES = Registry("recipe", "campaign.recipes", Recipe)
