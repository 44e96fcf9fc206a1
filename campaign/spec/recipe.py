"""A recipe: a function stage with a schema, found through the `campaign.recipes` entry points."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from campaign.base.files import is_file
from campaign_providers.registry import PluginError, Registry

log = logging.getLogger(__name__)

# From the validated arguments and the names of the stage's inputs, what is wrong with the pair, if anything.
InputCheck = Callable[[Any, frozenset[str]], str | None]
# From the arguments, each input's path if it is on this machine, and the number of a row to show, if any:
# the lines that `check` prints. It raises BadInput to refuse the data.
DataPreview = Callable[[Any, Mapping[str, Path | None], int | None], Sequence[str]]


@dataclass(frozen=True)
class RecipeInput:
    """One input of a recipe."""

    types: tuple[str, ...]  # the artifact types that it takes
    required: bool = True
    whole_model: bool = False  # a LoRA export, which holds only the changes to a model, will not do
    several: bool = False  # it may also be given as NAME_anything, any number of times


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
    preview: DataPreview = lambda arguments, inputs, row: ()
    # The `module:function`s in the validated arguments, which `check` looks for.
    named_functions: Callable[[Any], Sequence[str]] = lambda arguments: ()


RECIPES = Registry("recipe", "campaign.recipes", Recipe)


def lora_refusal(recipe: str | None, input_name: str, path: Path) -> str | None:
    """What to tell the user if the path holds a LoRA export, and the recipe needs a whole model there."""
    if recipe is None or not is_file(path / "adapter_config.json") or is_file(path / "config.json"):
        return None
    try:
        wanted = RECIPES.load(recipe).inputs.get(input_name)
    except PluginError as error:
        log.debug("Cannot tell what the recipe takes: %s", error)
        return None
    if wanted is None or not wanted.whole_model:
        return None
    return (
        f"{path} is a LoRA export (it has adapter_config.json and no config.json), and the recipe {recipe} "
        "needs a whole model: merge it into its base model first, as with PEFT's merge_and_unload()"
    )
