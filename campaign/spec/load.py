"""From a campaign file, or a stage's keys, to what jobs run. Bad input raises `BadInput`."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from campaign.base.errors import BadInput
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
from campaign.spec.matrix import combinations
from campaign.spec.places import fixed_clashes
from campaign.spec.problems import Problems, listing, nearest, spelled
from campaign.spec.requests import lacks_account
from campaign.spec.site import Site
from campaign.spec.sites import build_site, stage_site
from campaign.spec.spelling import respell, shapes
from campaign.spec.stage import START_FROM, Budget, Input, Plan, Stage
from campaign.spec.sweeps import expand
from campaign.spec.tree import Items, Keys, from_python, locate

_EXPECTED = "a campaign needs `stages:`, and `campaign init` writes an example"
_MATRIX_IN_DEFAULTS = "a matrix belongs to one stage; the stages that read it then run once for each variant"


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
    if not campaign.section("stages") and not problems.count:
        problems.add(campaign.section("stages").place, f"there are no stages; {_EXPECTED}")
    # After a fault in the site, one that refuses nothing lets the stages' own faults be found.
    stages = _stages(campaign, site or Site(scheduler="slurm", python="python"), folder, problems)
    problems.check()
    name = (top and top.name) or values.safe_name(file.stem) or "campaign"
    return Plan(name=name, folder=folder, source=source, stages=stages, budget=_budget(top))


def _budget(top: ProfileKeys | None) -> Budget:
    return Budget(node_hours=top.budget.node_hours if top and top.budget else None)


def resolve_budget(written: Any) -> Budget:
    """A campaign's budget from Python, written as in a campaign file."""
    problems = Problems()
    keys = respell(from_python({"budget": written}, "CampaignExecutor"), ProfileKeys, problems)
    top = problems.validate(ProfileKeys, keys)
    problems.check()
    return _budget(top)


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
    if campaign.section("defaults").section("matrix"):
        problems.add(campaign.section("defaults").places["matrix"], _MATRIX_IN_DEFAULTS)
    drafts: dict[str, list[Draft]] = {}
    lowered: dict[str, str] = {}
    for name in written:
        _check_name(name, [lowered.setdefault(name.lower(), name)], written.places[name], problems)
        draft = functools.partial(_draft_in_file, campaign, name, site, folder, problems)
        if found := _drafts(name, written.section(name), draft, problems):
            drafts[name] = found
    sources = Sources({name: each[0].stage for name, each in drafts.items()}, folder)
    # Links to a stage that failed would only repeat its fault.
    failed = [name for name in written if name not in drafts]
    linked = {
        name: [(draft, link_stage(draft, sources, problems)) for draft in each]
        for name, each in drafts.items()
        if not (failed and any(_may_name(draft, failed) for draft in each))
    }
    keys_of = {name: each[0].keys for name, each in drafts.items()}
    forms = {name: [stage for _, stage in each] for name, each in linked.items()}
    stages: dict[str, Stage] = {}
    for name in parents_first(forms, keys_of, problems):
        stages |= _expanded(linked[name], stages, folder, problems)
    _claim_paths([each for name in linked for each in _of(name, stages)], [], keys_of, folder, problems)
    return stages


def _of(name: str, stages: Mapping[str, Stage]) -> list[Stage]:
    """The stage with its variants."""
    return [stages[each] for each in (name, *stages[name].variants)] if name in stages else []


def _drafts(name: str, own: Keys, draft: Callable[[Keys], Draft | None], problems: Problems) -> list[Draft]:
    """One for each combination of the stage's matrix. Empty at the first that is at fault."""
    drafts = []
    for settings, keys in combinations(name, own, problems):
        if (found := draft(keys)) is None:
            return []
        drafts.append(replace(found, settings=settings))
    return drafts


def _draft_in_file(
    campaign: Keys, name: str, site: Site, folder: Path, problems: Problems, own: Keys
) -> Draft | None:
    written = campaign.section("stages")
    place = written.places[name]
    notify = campaign.without(*(key for key in campaign if key != "notify"))
    given = overlay_stage(campaign.section("defaults"), own)
    own_site = _site_of(name, site, given, folder, problems, (campaign.places.get("site", place), place))
    defaults = overlay_stage(_site_defaults(own_site, problems), campaign.section("defaults"))
    keys = overlay_stage(_defaults_for(name, overlay_stage(notify, defaults)), own)
    keys.place = place
    if written[name] is None and problems.count:  # it was not a mapping, which has been said
        return None
    # A misspelt `--set` must not add a stage that runs the default command.
    has_body = bodies(own if place.startswith("--set") else keys)
    if not has_body and (close := nearest(name, [other for other in written if other != name])):
        problems.add(place, f"needs a command, a recipe or a function; or did you mean {close}?")
        return None
    return draft_stage(name, keys, own_site, folder, problems)


def _expanded(
    linked: Sequence[tuple[Draft, Stage]], known: Mapping[str, Stage], folder: Path, problems: Problems
) -> dict[str, Stage]:
    """Empty if it or a parent is at fault."""
    if any(parent.partition("@")[0] not in known for _, stage in linked for parent in stage.parents):
        if not problems.count:  # as when a script has removed the stage that a branch reads
            problems.add(linked[0][0].keys.place, "depends on a stage that is not in the campaign")
        return {}
    try:
        return expand(linked, known, folder)
    except ValueError as error:
        problems.add(linked[0][0].keys.place, str(error))
        return {}


def _may_name(draft: Draft, stages: list[str]) -> bool:
    """Whether the draft may refer to one of `stages`; a bare word could be any stage's artifact."""
    references = [str(given.source) for given in draft.written.inputs.values()]
    heads = [re.split(r"[.@]", reference)[0] for reference in (*references, *draft.written.after)]
    bare = any(not re.search(r"[/.@]", reference) for reference in references)
    return bare or any(same_name(head, stages) for head in heads)


def _site_defaults(site: Site, problems: Problems) -> Keys:
    defaults = respell(from_python(site.defaults, f"site {site.name}: defaults"), StageKeys, problems)
    if defaults.section("matrix"):
        problems.add(defaults.places["matrix"], _MATRIX_IN_DEFAULTS)
    return defaults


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


def _claim_paths(
    stages: Iterable[Stage],
    others: Iterable[Stage],
    keys_of: Mapping[str, Keys],
    folder: Path,
    problems: Problems,
) -> None:
    """Refuse a checkpoint folder or an output's place that is one of the `others`', or an earlier stage's."""
    earlier = list(others)
    folders = {other.checkpoints.path: other.name for other in earlier}
    for stage in stages:
        keys, path = keys_of[stage.name.partition("@")[0]], stage.checkpoints.path
        if path and folders.setdefault(path, stage.name) != stage.name:
            message = (
                f"{folders[path]} and {stage.name} would both write checkpoints to {path}; give each its own"
            )
            problems.add(locate(keys, ["checkpoints", "path"]), message)
        if any(output.place for output in stage.outputs.values()):
            for output, message in fixed_clashes(stage, earlier, folder):
                problems.add(locate(keys, ["outputs", output, "from"]), message)
            earlier.append(stage)


def resolve_stages(
    name: str, keys: Mapping[str, Any], site: Site, known: Mapping[str, Stage], folder: Path
) -> dict[str, Stage]:
    """A stage from `keys` as a campaign file has them, after its variants. It may depend on the `known`.

    An input may also be an `Input`, an artifact or a `Path`, and a type may be an artifact class.
    """
    problems = Problems()
    own = respell(from_python(keys, name), StageKeys, problems)
    return _one_stage(name, own, site, known, folder, problems, with_defaults=True)


def resolve_stage(
    name: str, keys: Mapping[str, Any], site: Site, known: Mapping[str, Stage], folder: Path
) -> Stage:
    """`resolve_stages`, for a stage that may have no variants."""
    return _only(name, resolve_stages(name, keys, site, known, folder))


def _only(name: str, stages: Mapping[str, Stage]) -> Stage:
    if variants := stages[name].variants:
        raise BadInput(
            f"{name} would have variants ({listing(variants)}), and has to be one stage here: "
            "give it no matrix, and name one variant of a sweep that it reads"
        )
    return stages[name]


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
    keys = like.model_dump(exclude={"inputs", "drill", "site"}, exclude_defaults=True)
    keys["with"], keys["adapter"] = like.arguments, like.adapter
    keys.get("checkpoints", {}).pop("path", None)
    keys["outputs"] = {
        key: {"type": out.type, "name": out.name, "from": out.place} for key, out in like.outputs.items()
    }
    keys["ranks_per_node"] = like.ranks_per_node
    # What was chosen for `like` is an ordinary input here.
    chosen = {key: like.inputs[key].model_copy(update={"best": None, "choice": None}) for key in like.choices}
    keys["inputs"] = {key: {"from": source} for key, source in {**like.inputs, **chosen, **inputs}.items()}
    if like.recipe:
        keys.setdefault("checkpoints", {})["keep"] = like.checkpoints.keep or "all"
        keys.update(function=None, outputs=None, main_output=None)
    else:  # a recipe says what it takes; here the type that was there is all we know
        for key in (inputs.keys() & like.inputs.keys()) - {START_FROM}:
            keys["inputs"][key]["type"] = like.inputs[key].type
    written = {key: value for key, value in keys.items() if key in shapes(StageKeys)}
    own = respell(from_python(written, name), StageKeys, problems)
    own = apply_stage_overrides(own, name, overrides, problems)
    return _only(name, _one_stage(name, own, like.site, known, folder, problems))


def _site_of(
    name: str, site: Site, keys: Keys, folder: Path, problems: Problems, places: tuple[str, str]
) -> Site:
    """The stage's site, or the campaign's if that is at fault. `places` are the site's and the stage's."""
    own = stage_site(site, keys, folder, problems)
    if own and (lack := lacks_account(own, None if own is site else name)):
        problems.add(places[0] if own is site else places[1], lack)
    return own or site


def _one_stage(
    name: str,
    own: Keys,
    site: Site,
    known: Mapping[str, Stage],
    folder: Path,
    problems: Problems,
    with_defaults: bool = False,
) -> dict[str, Stage]:
    folder = Path(os.path.abspath(folder))
    others = {other: stage for other, stage in known.items() if other.partition("@")[0] != name}
    _check_name(name, others, name, problems)

    def draft(keys: Keys) -> Draft | None:
        own_site = _site_of(name, site, keys, folder, problems, (name, name))
        keys = overlay_stage(_site_defaults(own_site, problems), keys) if with_defaults else keys
        keys.place = name
        return draft_stage(name, keys, own_site, folder, problems)

    drafts, sources = _drafts(name, own, draft, problems), Sources(others, folder)
    if not drafts:
        problems.check()
    linked = [(each, link_stage(each, sources, problems)) for each in drafts]
    stages = _expanded(linked, others, folder, problems)
    _claim_paths(stages.values(), others.values(), {name: drafts[0].keys}, folder, problems)
    problems.check()
    return stages
