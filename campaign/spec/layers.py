"""Lays profiles, `--set` and defaults over one another."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from campaign.base.errors import BadInput
from campaign.spec import values
from campaign.spec.document import bare_scalar, parse
from campaign.spec.keys import BODIES, OWN_SITE_KEYS, ProfileKeys, StageKeys
from campaign.spec.problems import Problems, advice, spelled
from campaign.spec.section_keys import BudgetKeys
from campaign.spec.spelling import respell, shapes
from campaign.spec.tree import MAX_DEPTH, Keys, is_null, merge


def same_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that `name` is, in any case."""
    if name in names:
        return name
    return next((other for other in names if other.lower() == name.lower()), None)


def bodies(stage: Keys) -> list[str]:
    return [body for body in BODIES if not is_null(stage.get(body))]


def overlay_stage(under: Keys, over: Keys) -> Keys:
    """Merge two layers of stage keys. A command, function or recipe takes the place of another."""
    if given := bodies(over):
        replaced = [body for body in bodies(under) if body not in given]
        under = under.without(*replaced, *(["with"] if given == ["command"] else []))
    under = under.without(*(key for key in OWN_SITE_KEYS if key in over.section("site")))
    for section in ("inputs", "outputs"):
        if section in under and isinstance(over.get(section), Keys):
            over = over.without()
            over[section] = _named_like(over[section], under.section(section))
    return merge(under, over)


def _named_like(entries: Keys, earlier: Keys) -> Keys:
    renamed = Keys(entries.place)
    for name, entry in entries.items():
        known = spelled(name, earlier)
        renamed.put(name if known is None or known in entries else known, entry, entries.places[name])
    return renamed


def overlay(campaign: Keys, layer: Keys, problems: Problems) -> Keys:
    """Apply a profile, or one `--set`, to a campaign."""
    site, new_site = campaign.section("site"), layer.section("site")
    if new_site.replaces and _may_be(site, new_site["name"]):
        layer = layer.without()
        layer["site"] = new_site.without()  # naming the same site again keeps its settings
    result = merge(campaign, layer.without("stages"))
    if isinstance(layer.get("defaults"), Keys):
        result["defaults"] = overlay_stage(campaign.section("defaults"), layer["defaults"])
    stages = campaign.section("stages").without()
    changes = layer.section("stages")
    for typed, change in changes.items():
        name = same_name(typed, stages)
        if name is None and not is_null(change):
            stages.put(typed, change, changes.places[typed])
        elif name is None:
            problems.add(changes.places[typed], "there is no such stage to drop" + advice(typed, stages))
        elif is_null(change):
            del stages[name]
        else:
            stages[name] = overlay_stage(stages.section(name), change)
    result.put("stages", stages, stages.place)
    return result


def _may_be(site: Keys, name: Any) -> bool:
    said = [site[key] for key in ("extends", "name", "scheduler") if key in site]
    return not said or values.word(said[0]) == values.word(name)


def apply_overrides(campaign: Keys, overrides: Sequence[str], problems: Problems) -> Keys:
    # `site=NAME` starts the site afresh, so it goes before `site.account=X` wherever it was typed.
    for override in sorted(overrides, key=lambda text: not re.match(r"\s*site\s*=", text, re.IGNORECASE)):
        path, value, place = _split(override)
        stages = campaign.section("stages")
        if spelled(path[0], shapes(ProfileKeys)) is None or _is_stage_path(path, stages):
            if same_name(path[0], stages) is None:
                problems.add(place, _stray(path, stages))
                continue
            path.insert(0, "stages")
        campaign = overlay(campaign, respell(_nest(path, value, place), ProfileKeys, problems), problems)
    return campaign


def _is_stage_path(path: list[str], stages: Keys) -> bool:
    """Whether a stage that is named like a top-level key is meant: that key has no such key under it."""
    if len(path) < 2 or path[0] not in stages:
        return False
    return path[0] in ("name", "source") or (path[0] == "budget" and not spelled(path[1], shapes(BudgetKeys)))


def _stray(path: list[str], stages: Keys) -> str:
    key = ".".join(path)
    if known := spelled(path[0], shapes(StageKeys)):
        for_all = "site" if known in OWN_SITE_KEYS else "defaults"
        return f"say which stage, as in {next(iter(stages), 'STAGE')}.{key}, or use {for_all}.{key}"
    return f"{path[0]} is neither a stage nor a key" + advice(path[0], [*stages, *shapes(ProfileKeys)])


def apply_stage_overrides(stage: Keys, name: str, overrides: Sequence[str], problems: Problems) -> Keys:
    """Apply overrides such as `with.lr=1e-5` to one stage, whose name they may start with."""
    for override in overrides:
        path, value, place = _split(override)
        stage = override_stage(stage, without_stage_name(path, name), value, place, problems)
    return stage


def without_stage_name(path: list[str], name: str) -> list[str]:
    for prefix in (["stages", name], [name]):
        if path[: len(prefix)] == prefix and path[len(prefix) :] and path[0] not in shapes(StageKeys):
            path = path[len(prefix) :]
    return path


def override_stage(stage: Keys, path: list[str], value: Any, place: str, problems: Problems) -> Keys:
    return overlay_stage(stage, respell(_nest(path, value, place), StageKeys, problems))


def apply_section_overrides(section: str, overrides: Sequence[str], problems: Problems) -> Keys:
    """One section of a stage, from overrides that may start with its name."""
    stage = Keys()
    for override in overrides:
        path, value, place = _split(override)
        if path[0].lower() != section:
            path.insert(0, section)
        stage = merge(stage, respell(_nest(path, value, place), StageKeys, problems))
    return stage.section(section)


def _split(override: str) -> tuple[list[str], Any, str]:
    place = f"--set {override:.200}"
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise BadInput(f"{place}: expected KEY=VALUE, such as sft.with.lr=1e-5")
    is_variable = len(path) > 1 and path[-2].lower() == "env"
    if is_variable and "matrix" in path[1:-2] and text.lstrip().startswith("["):
        is_variable = False  # a list of its values
    if not (text.strip() or is_variable or "with" in path[:-1]):  # most likely an unset shell variable
        raise BadInput(f"{place}: has no value; give one, or write null for the default")
    may_be_text = is_variable or path[-1].lower() in ("command", "probe", "check")
    if text.lstrip().startswith(("'", '"') if is_variable else ("[", "{", "'", '"')):
        try:
            return path, parse(text, lambda line, inner: f"{place}: {inner}" if inner else place), place
        except BadInput:
            if not may_be_text:  # such as `[ -f x ] && y`
                raise
    return path, bare_scalar(text if is_variable else text.strip() or "null"), place


def _nest(path: list[str], value: Any, place: str) -> Keys:
    keys = Keys(place)
    keys.put(path[0], _nest(path[1:], value, place) if path[1:] else value, place)
    return keys
