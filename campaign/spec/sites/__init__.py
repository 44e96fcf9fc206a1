"""Sites as data: the built-in files beside this one, a user's own, and overrides of either."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from campaign.spec import values
from campaign.spec.document import read_document
from campaign.spec.keys import BODIES, OWN_SITE_KEYS, SiteKeys
from campaign.spec.problems import Problems, listing, nearest, spelled
from campaign.spec.site import Site
from campaign.spec.spelling import respell
from campaign.spec.tree import Items, Keys, from_python, is_null, locate, merge, to_python
from campaign_providers.clients import SCHEDULERS
from campaign_providers.launchers import LAUNCHERS
from campaign_providers.registry import PluginError

_HERE = Path(__file__).parent
_MOST_EXTENDS = 10
_EXPECTED = "a site file needs `scheduler:` or `extends:`"


@functools.cache
def builtin_sites() -> tuple[str, ...]:
    return tuple(sorted(file.stem for file in _HERE.glob("*.yaml")))


def site_names() -> list[str]:
    """What `site:` takes besides a file. A scheduler's name stands for any cluster that runs it."""
    return sorted({*builtin_sites(), *SCHEDULERS.names()})


def resolve_site(value: str | os.PathLike[str] | Mapping[str, Any], folder: Path) -> Site:
    """A built-in site or a site file, by name or as a mapping with overrides. Paths start at `folder`."""
    problems = Problems()
    keys = Keys("site")
    if isinstance(value, Mapping):
        keys = respell(from_python(value, "site"), SiteKeys, problems)
    else:
        keys.put("name", value, "site")
    site = build_site(keys, folder, problems)
    problems.check()
    assert site is not None
    return site


def build_site(keys: Keys, folder: Path, problems: Problems) -> Site | None:
    """The site that respelled `keys` describe; None after noting why not."""
    before = problems.count
    keys = _flatten(keys, folder, problems, 0)
    return _validated(keys, problems, before)


def stage_site(site: Site, stage: Keys, folder: Path, problems: Problems) -> Site | None:
    """The campaign's site, or the one that the stage names, with the stage's own keys in place of its keys.

    Unlike a campaign's, a stage's `directives` replace the site's, so that it can ask for other nodes.
    """
    own = stage.section("site").without()
    for key in OWN_SITE_KEYS:
        if not is_null(stage.get(key)):
            own.put(key, stage[key], stage.places[key])
    if not own:
        return site
    before = problems.count
    pointer = "name" if is_null(own.get("extends")) else "extends"
    if is_null(own.get(pointer)) or values.word(own[pointer]) == values.word(site.name):
        base = from_python(
            site.model_dump(exclude_defaults=True) | {"launcher": site.launcher},
            own.place,
        )
    else:
        base = _flatten(own.without(*own.keys() - {pointer}), folder, problems, 0)
    changes = _with_absolute_python(own.without("name", "extends"), folder)
    changed = _validated(merge(base, changes), problems, before)
    if changed and changed.scheduler != site.scheduler:
        message = f"stages queue one another's jobs, so all need the campaign's scheduler, {site.scheduler}"
        problems.add(own.place, message)
        return None
    return changed


def _validated(keys: Keys, problems: Problems, before: int) -> Site | None:
    """The site of flattened `keys`; None if there are more than `before` problems by then."""
    written = problems.validate(SiteKeys, keys)
    if written is None or problems.count > before:
        return None
    scheduler = SCHEDULERS.load(written.scheduler)
    launcher = written.launcher or scheduler.launcher
    _check_launcher(launcher, written.scheduler, locate(keys, ["launcher"]), problems)
    markers = "|".join(map(re.escape, filter(None, ("#SBATCH", "#PBS", scheduler.directive_marker))))
    for unwanted in (*BODIES, "with", "inputs", "outputs", "after", "site", *OWN_SITE_KEYS):
        if unwanted in keys.section("defaults"):
            problems.add(locate(keys, ["defaults", unwanted]), "belongs in the campaign file, not in a site")
    fields = {name: getattr(written, name) for name in SiteKeys.model_fields if name in Site.model_fields}
    fields.update(
        name=written.name or written.scheduler,
        launcher=launcher,
        directives=[re.sub(rf"^({markers})\s+", "", directive) for directive in written.directives],
        queues={name: _queue(dict(queue)) for name, queue in written.queues.items()},
        defaults=to_python(keys.section("defaults"), as_text=True),
    )
    site = Site.model_validate(fields)
    for index, directive in enumerate(site.directives):
        if not directive.startswith("-"):
            problems.add(locate(keys, ["directives", index]), "expected an option, such as `-C gpu`")
    return site if problems.count == before else None


def _check_launcher(name: str, scheduler: str, place: str, problems: Problems) -> None:
    try:
        needed = LAUNCHERS.choose(name).scheduler
    except PluginError as error:
        problems.add(place, str(error))
        return
    if needed not in (None, scheduler):
        problems.add(place, f"{name} needs `scheduler: {needed}`")


def _queue(limits: dict[str, Any]) -> dict[str, Any]:
    return {**limits, "tiers": sorted(map(dict, limits["tiers"]), key=lambda tier: tier["max_nodes"])}


def _flatten(keys: Keys, folder: Path, problems: Problems, depth: int) -> Keys:
    """`keys` laid over everything that they extend."""
    keys = _with_absolute_python(keys, folder)
    pointer = "name" if is_null(keys.get("extends")) else "extends"
    if is_null(keys.get(pointer)):
        return keys
    place = keys.places[pointer]
    try:
        target = values.line(keys[pointer])
    except ValueError as error:
        problems.add(place, str(error))
        return keys.without(pointer)
    builtin = spelled(target, builtin_sites())
    if pointer == "name" and "scheduler" in keys and (depth or not (builtin or _is_file_name(target))):
        return keys  # it describes a machine of its own
    file = _HERE / f"{builtin}.yaml" if builtin else folder / os.path.expanduser(target)
    if not os.path.isfile(file):
        if scheduler := spelled(target, SCHEDULERS.names()):
            base = Keys(place)
            base.put("name", scheduler, place)
            base.put("scheduler", scheduler, place)
            return _extend(base, keys.without(pointer))
        problems.add(place, _no_such_site(target, file, in_file=pointer == "name" and depth > 0))
    elif depth >= _MOST_EXTENDS:
        problems.add(place, "site files extend one another in a cycle")
    else:
        own = respell(read_document(file, _EXPECTED), SiteKeys, problems)
        if not own.keys() & {"name", "scheduler", "extends"}:
            problems.add(own.place, _EXPECTED)
        base = _flatten(own, file.parent, problems, depth + 1)
        if "name" not in own:
            base.put("name", file.stem, place)
        return _extend(base, keys.without(pointer))
    return keys.without(pointer)


def _extend(base: Keys, keys: Keys) -> Keys:
    merged = merge(base.without("launcher") if _changes_scheduler(base, keys) else base, keys)
    inherited, added = base.get("directives"), keys.get("directives")
    if isinstance(inherited, Items) and isinstance(added, Items):  # a site's own are required
        merged["directives"] = Items([*inherited, *added], [*inherited.places, *added.places])
    return merged


def _changes_scheduler(base: Keys, keys: Keys) -> bool:
    return "scheduler" in keys and values.word(keys["scheduler"]) != values.word(base.get("scheduler"))


def _with_absolute_python(keys: Keys, folder: Path) -> Keys:
    python = keys.get("python")
    keys = keys.without()
    if isinstance(python, str | os.PathLike) and "/" in os.fspath(python):
        keys["python"] = os.path.abspath(folder / os.path.expanduser(python))
    return keys


def _is_file_name(target: str) -> bool:
    return "/" in target or target.lower().endswith((".yaml", ".yml", ".json"))


def _no_such_site(target: str, file: Path, *, in_file: bool) -> str:
    if in_file:
        return _EXPECTED
    if _is_file_name(target):
        return f"the site file {file} does not exist"
    close = nearest(target, site_names())
    return (
        f"unknown site {target}; "
        + (f"did you mean {close}? Otherwise " if close else "")
        + f"choose from {listing(site_names())}, or give a site file's path"
    )
