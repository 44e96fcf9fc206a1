"""Builds one stage from its merged keys: first on its own, then linked to the stages that it names."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from campaign.spec import functions, recipes, values
from campaign.spec.checkpoint_pattern import COPIES_KEPT, has_step
from campaign.spec.inputs import Sources, conform
from campaign.spec.keys import BODIES, StageKeys
from campaign.spec.layers import bodies
from campaign.spec.places import read_place
from campaign.spec.problems import Problems, advice, listing, spelled
from campaign.spec.queues import choose_queue
from campaign.spec.recipe import Recipe, lora_refusal
from campaign.spec.section_keys import WatchdogKeys
from campaign.spec.site import Site
from campaign.spec.spelling import respell
from campaign.spec.stage import Input, Output, Stage, WatchdogSettings
from campaign.spec.tree import Keys, from_python, locate, to_python

_STORED_NAME = re.compile(r"\w[\w.+=-]{0,199}", re.ASCII)


@dataclass
class Draft:
    """A stage without its `inputs` and `after`, which need the other stages."""

    stage: Stage
    keys: Keys
    written: StageKeys
    recipe: Recipe | None
    arguments: BaseModel | None  # the recipe's, if they are valid
    settings: dict[str, str] = field(default_factory=dict)  # its values of the stage's own matrix


def draft_stage(name: str, keys: Keys, site: Site, folder: Path, problems: Problems) -> Draft | None:
    """None when its faults leave its outputs unknown."""
    written = problems.validate(StageKeys, keys)
    given = bodies(keys)
    if not given:
        problems.add(keys.place, "needs a command, a recipe or a function")
    elif len(given) > 1:
        problems.add(
            keys.places[given[1]], f"has both {given[0]} and {given[1]}; keep one of {listing(BODIES)}"
        )
    if written is None or len(given) != 1:
        return None
    before = problems.count
    fields = _settings(written, site, folder)
    _check_names("input", written.inputs, keys.section("inputs"), problems)
    _check_names("output", written.outputs, keys.section("outputs"), problems)
    outputs = _outputs(written, keys, folder, problems)
    arguments, recipe, validated = keys.section("with"), None, None
    try:
        if written.recipe:
            fields["recipe"], recipe = recipes.find_recipe(written.recipe)
            fields["function"] = recipe.function
        elif written.function:
            fields["function"] = functions.function_name(written.function)
            if definition := functions.find_definition(fields["function"], folder, site, written.env):
                arguments = functions.check_call(definition, keys, [*written.inputs, *outputs], problems)
        elif arguments:
            problems.add(keys.places["with"], "a command takes no `with`; pass values through `env`")
    except ValueError as error:
        problems.add(keys.places[given[0]], str(error))
        return None
    fields["arguments"] = _json_arguments(arguments, problems)
    if recipe:
        arguments = recipes.respell_arguments(arguments, recipe.arguments, problems)
        if "with" not in keys:
            arguments.place = f"{keys.place}.with"
        validated = problems.validate(recipe.arguments, arguments, to_python(arguments))
        if validated is None or problems.count > before:
            return None
        fields["arguments"] = validated.model_dump(mode="json", by_alias=True, exclude_unset=True)
        for function in recipe.named_functions(validated):
            try:
                functions.find_definition(function, folder, site, written.env)
            except ValueError as error:
                problems.add(arguments.place, str(error))
        fields["checkpoints"].setdefault("keep", recipe.keep)
        if recipe.preload and fields.setdefault("restart", "warm") == "warm":
            fields["preload"] = tuple(dict.fromkeys((*recipe.preload, *written.preload)))
        if recipe.guard_kind != "auto" and fields["guard"].get("kind", "auto") == "auto":
            fields["guard"]["kind"] = recipe.guard_kind
        outputs = _recipe_outputs(recipe, validated, written, keys, problems)
    if written.preload:
        fields.setdefault("restart", "warm")
    fields.setdefault("adapter", "auto")
    fields.update(name=name, site=site, outputs=outputs)
    fields["main_output"] = _main_output(outputs, written, keys, problems)
    stage = Stage.model_validate(fields)
    _check_stored_names(stage, written, keys, problems)
    _check_sizes(stage, keys, problems)
    _check_checkpoint_names(stage, keys, problems)
    return Draft(stage, keys, written, recipe, validated)


def _given(section: BaseModel | None) -> dict[str, Any]:
    return {name: getattr(section, name) for name in section.model_fields_set} if section else {}


def site_heartbeat_limit(site: Site) -> float:
    """The `watchdog.node` of a stage that does not set it. Mistakes in the site are told elsewhere."""
    problems = Problems()
    defaults = respell(from_python(site.defaults, site.name), StageKeys, problems)
    written = problems.validate(WatchdogKeys, defaults.section("watchdog"))
    return WatchdogSettings().node if written is None or written.node is None else written.node


def _settings(written: StageKeys, site: Site, folder: Path) -> dict[str, Any]:
    """The fields that need nothing but the keys and the site."""
    fields = {name: value for name, value in _given(written).items() if name in Stage.model_fields}
    checkpoints = _given(written.checkpoints)
    if path := checkpoints.pop("path", None):
        checkpoints["path"] = os.path.abspath(folder / os.path.expanduser(path))
    if "pattern" in checkpoints and not has_step(checkpoints["pattern"]):
        checkpoints.setdefault("keep", COPIES_KEPT)
    share = written.spares
    limits = {name: limit for name, limit in _given(written.watchdog).items() if limit is not None}
    return fields | {
        "inputs": {},
        "after": (),
        "spares": math.ceil(share * written.nodes) if isinstance(share, Fraction) else share,
        "ranks_per_node": written.ranks_per_node or site.ranks_per_node,
        "queue": written.queue or site.queue,
        "checkpoints": checkpoints,
        "watchdog": {"node": site_heartbeat_limit(site)} | limits,  # which `watchdog: off` leaves on
        "limits": _given(written.limits),
        "budget": _given(written.budget),
        "guard": _given(written.guard),
        "notify": _given(written.notify),
        "wandb": dict(written.wandb or {}),
        "signatures": [dict(signature) for signature in written.signatures],
        "drill": [dict(fault) for fault in written.drill],
    }


def _json_arguments(arguments: Keys, problems: Problems) -> dict[str, Any]:
    plain: dict[str, Any] = to_python(arguments)
    for name, value in plain.items():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError):
            message = "arguments are stored as JSON: use text, finite numbers, booleans, lists and mappings"
            problems.add(arguments.places[name], message)
    return plain


def _check_names(kind: str, names: Iterable[str], keys: Keys, problems: Problems) -> None:
    variables: dict[str, str] = {}
    for name in names:
        try:
            variable = f"CAMPAIGN_{kind}_{values.name(name)}".upper().replace("-", "_")
            if variables.setdefault(variable, name) != name:
                raise ValueError(f"{variables[variable]} and {name} would both be {variable}; rename one")
        except ValueError as error:
            problems.add(keys.places[name], str(error))


def _outputs(written: StageKeys, keys: Keys, folder: Path, problems: Problems) -> dict[str, Output]:
    outputs = {}
    for name, output in written.outputs.items():
        place = None
        try:
            if output.place and written.recipe:
                raise ValueError("a recipe writes its outputs where they are committed; remove `from`")
            place = output.place and read_place(output.place, folder)
        except ValueError as error:
            problems.add(locate(keys, ["outputs", name, "from"]), str(error))
        outputs[name] = Output(type=output.type, name=output.name or name, place=place)
    return outputs


def _recipe_outputs(
    recipe: Recipe, arguments: BaseModel, written: StageKeys, keys: Keys, problems: Problems
) -> dict[str, Output]:
    names = dict(recipe.artifact_names(arguments))
    for name, output in written.outputs.items():
        if recipe.outputs.get(name) != output.type:
            own = listing(f"{key}: {kind}" for key, kind in recipe.outputs.items())
            problems.add(locate(keys, ["outputs", name]), f"the recipe sets its own outputs, which are {own}")
        elif output.name:
            names[name] = output.name
    return {name: Output(type=kind, name=names.get(name, name)) for name, kind in recipe.outputs.items()}


def _main_output(
    outputs: dict[str, Output], written: StageKeys, keys: Keys, problems: Problems
) -> str | None:
    if written.main_output is None:
        return next(iter(outputs), None) if written.recipe or len(outputs) == 1 else None
    main = spelled(written.main_output, outputs)
    if main is None:
        problems.add(keys.places["main_output"], f"is not an output{advice(written.main_output, outputs)}")
    return main


def _check_stored_names(stage: Stage, written: StageKeys, keys: Keys, problems: Problems) -> None:
    stored = [output.name.lower() for output in stage.outputs.values()]
    for key, output in written.outputs.items():
        if output.name and not _STORED_NAME.fullmatch(output.name):
            message = "is not a safe file name: use letters, digits, `.`, `_` and `-`"
            problems.add(locate(keys, ["outputs", key, "name"]), message)
        elif output.name and stored.count(output.name.lower()) > 1:
            problems.add(
                locate(keys, ["outputs", key, "name"]), "two outputs would be stored under this name"
            )


def _check_checkpoint_names(stage: Stage, keys: Keys, problems: Problems) -> None:
    pattern, marker = stage.checkpoints.pattern, stage.checkpoints.marker
    if stage.recipe and (pattern or marker):
        place = locate(keys, ["checkpoints", "pattern" if pattern else "marker"])
        problems.add(
            place, f"the recipe {stage.recipe} names its own checkpoints; set this on other stages only"
        )
    elif pattern and marker and has_step(marker) and not has_step(pattern):
        problems.add(locate(keys, ["checkpoints", "marker"]), "can hold {step} only if the pattern does")
    elif pattern and pattern == marker:
        problems.add(locate(keys, ["checkpoints", "marker"]), "is the checkpoint itself; leave it out")


def _check_sizes(stage: Stage, keys: Keys, problems: Problems) -> None:
    if stage.min_nodes and stage.min_nodes > stage.nodes:
        problems.add(keys.places["min_nodes"], f"{stage.min_nodes} is more than the {stage.nodes} of `nodes`")
    if stage.grace and stage.grace >= stage.walltime:
        problems.add(keys.places["grace"], "must be shorter than the walltime, or no time is left to train")
    is_own = "defaults" not in keys.places.get("min_walltime", "").rpartition(": ")[2].split(".")
    if is_own and stage.min_walltime and stage.min_walltime > stage.walltime:
        problems.add(keys.places["min_walltime"], "must not be longer than the walltime")
    last = recipes.last_step(stage) if stage.drill else None
    for index, fault in enumerate(stage.drill):
        if fault.node is not None and fault.node >= stage.nodes:
            message = f"the active hosts are numbered 0 to {stage.nodes - 1}"
            problems.add(locate(keys, ["drill", index, "node"]), message)
        if last is not None and fault.step > last:
            problems.add(locate(keys, ["drill", index, "step"]), f"the stage ends at step {last}")
    try:
        choose_queue(stage)
    except ValueError as error:
        problems.add(keys.place, str(error))


def link_stage(draft: Draft, sources: Sources, problems: Problems) -> Stage:
    """The whole stage, with its inputs and `after` resolved against `sources`."""
    keys, written = draft.keys, draft.written
    before = problems.count
    inputs: dict[str, Input] = {}
    for typed, given in written.inputs.items():
        try:
            source = sources.resolve(given.source, given.type, draft.stage)
            name, source = _fit_recipe(typed, source, draft)
            if source.stage:
                _check_parent(source.stage, sources)
            if source.kind == "every" and any(other.kind == "every" for other in inputs.values()):
                raise ValueError("a stage can have only one `@every` input")
            if source.kind == "every" and draft.stage.checkpoints.path:
                raise ValueError("its runs would share one checkpoint folder; remove checkpoints.path")
        except ValueError as error:
            problems.add(locate(keys, ["inputs", typed, "from"]), str(error))
            continue
        try:
            inputs[name] = sources.ranked(source, given.best) if given.best else source
        except ValueError as error:
            problems.add(locate(keys, ["inputs", typed, "best"]), str(error))
    if draft.recipe and problems.count == before:
        _check_recipe_inputs(draft, draft.recipe, frozenset(inputs), problems)
    after: dict[str, None] = {}
    for index, typed in enumerate(written.after):
        try:
            after[_check_parent(typed, sources)] = None
        except ValueError as error:
            problems.add(locate(keys, ["after", index]), str(error))
    return draft.stage.model_copy(update={"inputs": inputs, "after": tuple(after)})


def _check_parent(typed: str, sources: Sources) -> str:
    parent = sources.stage(typed)
    if any(each.is_template for each in (parent, *map(sources.stage, parent.variants))):
        raise ValueError(every_refusal(parent.name))
    return parent.name


def every_refusal(parent: str) -> str:
    return f"{parent} runs once per checkpoint (`@every`), so no stage can depend on it"


def _fit_recipe(typed: str, source: Input, draft: Draft) -> tuple[str, Input]:
    if draft.recipe is None:
        return typed, source
    name = kind = spelled(typed, draft.recipe.inputs)
    for key, wanted in draft.recipe.inputs.items():
        if kind is None and wanted.several and typed.lower().startswith((f"{key}_", f"{key}-")):
            name, kind = typed, key
    if name is None or kind is None:
        raise ValueError(
            f"the recipe {draft.stage.recipe} takes no such input{advice(typed, draft.recipe.inputs)}"
        )
    path = Path(source.location or "")
    is_readable = source.kind == "path" and os.access(path, os.X_OK)
    if is_readable and (refusal := lora_refusal(draft.stage.recipe, name, path)):
        raise ValueError(refusal)
    who = f"the recipe {draft.stage.recipe} takes"
    return name, conform(source, draft.recipe.inputs[kind].types, who, exact=True)


def _check_recipe_inputs(draft: Draft, recipe: Recipe, given: frozenset[str], problems: Problems) -> None:
    missing = [name for name, wanted in recipe.inputs.items() if wanted.required and name not in given]
    for name in missing:
        kinds = " or ".join(recipe.inputs[name].types)
        problems.add(draft.keys.place, f"the recipe {draft.stage.recipe} needs the input {name} ({kinds})")
    if missing:
        return
    for check in (recipe.check_inputs, recipe.objection):
        if problem := check(draft.arguments, given):
            problems.add(draft.keys.place, problem)
