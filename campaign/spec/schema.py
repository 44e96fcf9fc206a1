"""The campaign file's JSON Schema, for editors."""

from typing import Any

from campaign.spec.keys import CampaignKeys
from campaign.spec.recipe import RECIPES, Recipe
from campaign.spec.sites import site_names
from campaign.spec.values import NAME_PATTERN
from campaign_providers.clients import SCHEDULERS
from campaign_providers.launchers import LAUNCHERS

# What may stand in place of each mapping.
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "InputKeys": {"type": "string"},
    "WatchdogKeys": {"enum": ["off", False]},
    "FaultKeys": {"type": ["integer", "string"]},
}


def json_schema() -> dict[str, Any]:
    """Describes the documented spellings. Any key may be left out, since another layer may give it."""
    schema = CampaignKeys.model_json_schema()
    definitions = schema["$defs"]
    shorthands = _SHORTHANDS | {
        "OutputKeys": {"enum": definitions["OutputKeys"]["properties"]["type"]["enum"]},
        **{key: {"type": "string", "examples": site_names()} for key in ("SiteKeys", "StageSiteKeys")},
    }
    site = definitions["SiteKeys"]["properties"]
    for key, registry in (("scheduler", SCHEDULERS), ("launcher", LAUNCHERS)):
        notes = {note: site[key][note] for note in ("description", "default")}
        site[key] = {**notes, "enum": registry.names()}
    for definition in (schema, *definitions.values()):
        definition.pop("required", None)
        definition["properties"] = {key: _loosen(rule) for key, rule in definition["properties"].items()}
    stage = definitions["StageKeys"]
    working = dict(sorted(RECIPES.working()))
    stage["properties"]["recipe"]["examples"] = list(working)
    stage["allOf"] = [_recipe_rule(name, recipe, definitions) for name, recipe in working.items()]
    for name, shorthand in shorthands.items():
        definitions[name] = {"anyOf": [definitions[name], shorthand]}
    schema["properties"]["stages"]["propertyNames"] = {"pattern": f"^{NAME_PATTERN}$"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "Campaign file",
        "patternProperties": {"^(x-|[._$])": {}},
    }


def _loosen(rule: dict[str, Any]) -> dict[str, Any]:
    """Allow null for a key or an entry, and a lone item for a list."""
    notes = {note: rule[note] for note in ("description", "default") if rule.get(note) is not None}
    own = {word: value for word, value in rule.items() if word not in ("title", "description", "default")}
    options = [option for option in own.get("anyOf", [own]) if option != {"type": "null"}]
    for option in list(options):
        if option.get("type") == "array":
            options.append(option["items"])
        elif isinstance(entry := option.get("additionalProperties"), dict):
            option["additionalProperties"] = {"anyOf": [entry, {"type": "null"}]}
    return {**notes, "anyOf": [*options, {"type": "null"}]}


def _recipe_rule(name: str, recipe: Recipe, definitions: dict[str, Any]) -> dict[str, Any]:
    arguments = recipe.arguments.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
    definitions.update({f"{name}.{model}": rule for model, rule in arguments.pop("$defs", {}).items()})
    arguments.pop("required", None)
    return {
        "if": {"properties": {"recipe": {"const": name}}, "required": ["recipe"]},
        "then": {"properties": {"with": arguments}},
    }
