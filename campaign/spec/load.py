"""From a campaign file, or a stage's keys, to what jobs run. Bad input raises `BadInput`."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from campaign.spec import values
from campaign.spec.build import Draft, draft_stage, link_stage
from campaign.spec.document import read_document
from campaign.spec.graph import parents_first
from campaign.spec.inputs import Sources
from campaign.spec.keys import CampaignKeys, ProfileKeys, StageKeys
from campaign.spec.layers import (
    apply_overrides,
    apply_stage_overrides,
    bodies,
    overlay,
    overlay_stage,
    same_name,
)
from campaign.spec.places import fixed_clashes
from campaign.spec.problems import Problems, listing, nearest, spelled
from campaign.spec.requests import lacks_account
from campaign.spec.site import Site
from campaign.spec.sites import build_site
from campaign.spec.spelling import respell, shapes
from campaign.spec.stage import START_FROM, Input, Plan, Stage
from campaign.spec.tree import Items, Keys, from_python, locate

_EXPECTED = "a campaign needs `stages:`, and `campaign init` writes an example"


def load_plan(file: Path, profile: str | None = None, overrides: Sequence[str] = ()) -> Plan:
    """Read a campaign file, and apply a profile and then `KEY=VALUE` overrides."""
    file = Path(file)
    folder = file.absolute().parent.resolve()
    problems = Problems()
    document = read_document(file, _EXPECTED)
    anchors = [key for key in document if key.lower().startswith(("x-", ".", "_", "$schema"))]
    campaign = respell(document.without(*anchors), CampaignKeys, problems)
    if profile is not None:
        campaign = overlay(campaign, _profile(campaign, profile, problems), problems)
    campaign = apply_overrides(campaign, overrides, problems)

    top = problems.validate(ProfileKeys, campaign.without("site", "defaults", "notify", "stages", "profiles"))
    source = _source(top.source, campaign, folder, problems) if top and top.source is not None else None
    site = build_site(campaign.section("site"), folder, problems)
    if site and (lack := lacks_account(site)):
        problems.add(campaign.places["site"], lack)
    if not campaign.section("stages") and not problems.count:
        problems.add(campaign.section("stages").place, f"there are no stages; {_EXPECTED}")
    # After a fault in the site, one that refuses nothing lets the stages' own faults be found.
    stages = _stages(campaign, site or Site(scheduler="slurm", python="python"), folder, problems)
    problems.check()
    name = (top and top.name) or values.safe_name(file.stem) or "campaign"
    return Plan(name=name, folder=folder, source=source, stages=stages)


def _profile(campaign: Keys, typed: str, problems: Problems) -> Keys:
    profiles = campaign.section("profiles")
    name = spelled(typed, profiles)
    if name is None:
        close = nearest(typed, profiles)
        choices = f"the profiles are {listing(profiles)}" if profiles else "the file has none"
        guess = f"; did you mean {close}?" if close else ""
        problems.add(profiles.place, f"there is no profile {typed}: {choices}{guess}")
        problems.check()
    return profiles.section(name or typed)


def _source(paths: list[str], campaign: Keys, folder: Path, problems: Problems) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for index, typed in enumerate(paths):
        place = locate(campaign, ["source", index])
        relative = os.path.relpath(folder / os.path.expanduser(typed), folder)
        if relative.split(os.sep)[0] == os.pardir:
            problems.add(place, f"{typed} is outside {folder}; only what lies beside the file can be frozen")
        elif os.path.exists(folder / relative):
            found[relative] = None
        elif matches := glob.glob(relative, root_dir=folder, recursive=True):
            found.update(dict.fromkeys(sorted(matches)))
        else:
            problems.add(place, f"{folder / relative} does not exist")
    return tuple(found)


def _stages(campaign: Keys, site: Site, folder: Path, problems: Problems) -> dict[str, Stage]:
    written = campaign.section("stages")
    defaults = overlay_stage(_site_defaults(site, problems), campaign.section("defaults"))
    defaults = overlay_stage(campaign.without(*(key for key in campaign if key != "notify")), defaults)
    drafts: dict[str, Draft] = {}
    lowered: dict[str, str] = {}
    for name in written:
        place = written.places[name]
        _check_name(name, [lowered.setdefault(name.lower(), name)], place, problems)
        keys = overlay_stage(_defaults_for(name, defaults), written.section(name))
        keys.place = place
        if written[name] is None and problems.count:  # it was not a mapping, which has been said
            continue
        # A misspelt `--set` must not add a stage that runs the default command.
        has_body = bodies(written.section(name) if place.startswith("--set") else keys)
        if not has_body and (close := nearest(name, [other for other in written if other != name])):
            problems.add(place, f"needs a command, a recipe or a function; or did you mean {close}?")
        elif draft := draft_stage(name, keys, site, folder, problems):
            drafts[name] = draft
    sources = Sources({name: draft.stage for name, draft in drafts.items()}, folder)
    # Links to a stage that failed would only repeat its fault.
    failed = [name for name in written if name not in drafts]
    stages = {
        name: link_stage(draft, sources, problems)
        for name, draft in drafts.items()
        if not (failed and _may_name(draft, failed))
    }
    keys_of = {name: draft.keys for name, draft in drafts.items()}
    folders: dict[str, str] = {}
    for stage in stages.values():
        _claim_folder(stage, folders, keys_of[stage.name], problems)
    earlier: list[Stage] = []
    for stage in stages.values():
        if any(output.place for output in stage.outputs.values()):
            _claim_places(stage, earlier, folder, keys_of[stage.name], problems)
            earlier.append(stage)
    return {name: stages[name] for name in parents_first(stages, keys_of, problems)}


def _may_name(draft: Draft, stages: list[str]) -> bool:
    """Whether the draft may refer to one of `stages`; a bare word could be any stage's artifact."""
    references = [str(given.source) for given in draft.written.inputs.values()]
    heads = [re.split(r"[.@]", reference)[0] for reference in (*references, *draft.written.after)]
    bare = any(not re.search(r"[/.@]", reference) for reference in references)
    return bare or any(same_name(head, stages) for head in heads)


def _site_defaults(site: Site, problems: Problems) -> Keys:
    return respell(from_python(site.defaults, f"site {site.name}: defaults"), StageKeys, problems)


def _defaults_for(name: str, defaults: Keys) -> Keys:
    """A stage that the defaults make every stage wait for does not wait for itself."""
    defaults = defaults.without()
    if isinstance(after := defaults.get("after"), Items):
        kept = [index for index, item in enumerate(after) if values.word(item) != name.lower()]
        defaults["after"] = Items((after[index] for index in kept), (after.places[index] for index in kept))
    if inputs := defaults.section("inputs"):
        heads = {key: re.split(r"[.@]", values.word(inputs.section(key).get("from")))[0] for key in inputs}
        defaults["inputs"] = inputs.without(*(key for key, head in heads.items() if head == name.lower()))
    return defaults


def _check_name(name: str, others: Iterable[str], place: str, problems: Problems) -> None:
    try:
        values.name(name)
    except ValueError as error:
        problems.add(place, str(error))
    for other in others:
        if other != name and other.lower() == name.lower():
            problems.add(place, f"differs from the stage {other} only in case; rename one")


def _claim_folder(stage: Stage, folders: dict[str, str], keys: Keys, problems: Problems) -> None:
    path = stage.checkpoints.path
    if path and folders.setdefault(path, stage.name) != stage.name:
        message = (
            f"{folders[path]} and {stage.name} would both write checkpoints to {path}; give each its own"
        )
        problems.add(locate(keys, ["checkpoints", "path"]), message)


def _claim_places(
    stage: Stage, others: Iterable[Stage], folder: Path, keys: Keys, problems: Problems
) -> None:
    for output, message in fixed_clashes(stage, others, folder):
        problems.add(locate(keys, ["outputs", output, "from"]), message)


def resolve_stage(
    name: str, keys: Mapping[str, Any], site: Site, known: Mapping[str, Stage], folder: Path
) -> Stage:
    """One stage from `keys` as a campaign file has them. It may depend on the `known` stages.

    An input may also be an `Input`, an artifact or a `Path`, and a type may be an artifact class.
    """
    problems = Problems()
    own = respell(from_python(keys, name), StageKeys, problems)
    return _one_stage(name, overlay_stage(_site_defaults(site, problems), own), site, known, folder, problems)


def derive_stage(
    like: Stage,
    name: str,
    overrides: Sequence[str],
    known: Mapping[str, Stage],
    folder: Path,
    inputs: Mapping[str, Input],
) -> Stage:
    """A new stage like another, with `inputs` in place of its own and `KEY=VALUE` overrides applied."""
    problems = Problems()
    if name in known or name == like.name:
        problems.add(name, "there is already a stage of this name; choose another")
    keys = like.model_dump(exclude={"inputs", "drill"}, exclude_defaults=True)
    keys["with"], keys["adapter"] = like.arguments, like.adapter
    keys.get("checkpoints", {}).pop("path", None)
    keys["outputs"] = {
        key: {"type": out.type, "name": out.name, "from": out.place} for key, out in like.outputs.items()
    }
    keys["ranks_per_node"] = like.ranks_per_node
    keys["adapter"] = like.adapter
    keys["inputs"] = {key: {"from": source} for key, source in {**like.inputs, **inputs}.items()}
    if like.recipe:
        keys.setdefault("checkpoints", {})["keep"] = like.checkpoints.keep or "all"
        keys.update(function=None, outputs=None, main_output=None)
    else:  # a recipe says what it takes; here the type that was there is all we know
        for key in (inputs.keys() & like.inputs.keys()) - {START_FROM}:
            keys["inputs"][key]["type"] = like.inputs[key].type
    written = {key: value for key, value in keys.items() if key in shapes(StageKeys)}
    own = respell(from_python(written, name), StageKeys, problems)
    own = apply_stage_overrides(own, name, overrides, problems)
    return _one_stage(name, own, like.site, known, folder, problems)


def _one_stage(
    name: str, keys: Keys, site: Site, known: Mapping[str, Stage], folder: Path, problems: Problems
) -> Stage:
    folder = Path(os.path.abspath(folder))
    others = {other: stage for other, stage in known.items() if other != name}
    keys.place = name
    _check_name(name, others, name, problems)
    if lack := lacks_account(site):
        problems.add(name, lack)
    draft = draft_stage(name, keys, site, folder, problems)
    if draft is None:
        problems.check()
    assert draft is not None
    stage = link_stage(draft, Sources(others, folder), problems)
    folders = {other.checkpoints.path: other.name for other in others.values() if other.checkpoints.path}
    _claim_folder(stage, folders, keys, problems)
    _claim_places(stage, others.values(), folder, keys, problems)
    problems.check()
    return stage
