# ruff: noqa: RUF012  (pydantic copies mutable defaults)
"""One version of a stage as a plan stores it, and that stored form.

Every field is stored, so that a default which changes later cannot change a frozen campaign. The first
release left defaults out, and `format_1_defaults.json` holds what they were.
"""

import functools
import json
import typing
from pathlib import Path
from typing import Any, Literal

from campaign.base.disk import Record
from campaign.spec.model import Model
from campaign.spec.stage import BestChoice, Stage

Origin = Literal["file", "python", "branch", "every", "launch"]

# By the path of a model's field in a stored stage, such as `stage.site.queues`.
_DEFAULTS: dict[str, Record] = json.loads(Path(__file__).with_name("format_1_defaults.json").read_bytes())


class SubmitterEnvironment(Model):
    """What a stage's jobs need of the shell that declared it, besides its search paths."""

    python_env: str | None = None  # the folder of its virtual or conda environment
    modules: tuple[str, ...] = ()  # loaded, with their versions
    earlier_modules: tuple[str, ...] = ()  # loaded when earlier plans were written; these versions win
    modules_home: str | None = None
    module_path: str | None = None
    threads: str | None = None  # OMP_NUM_THREADS


class StageVersion(Model):
    """A stage, and where and from which source it runs."""

    stage: Stage
    origin: Origin
    generation: int = 1  # goes up when the stage has to start again from step 0
    revision: int = 0  # the plan that holds this version
    source: str | None = None  # the frozen copy, in the run directory's `source`
    source_revision: int = 0  # the last plan that changed the source's contents
    commit: str | None = None  # as `git describe` gave it
    folder: str  # of which that is a copy
    workdir: str  # relative to the run directory, or absolute if nothing is frozen
    base_env: dict[str, str] = {}  # the PATH of whoever ran `run`, which PBS would not pass on
    submitter: SubmitterEnvironment | None = None  # None in the plans of earlier releases
    downloads: dict[str, str] = {}  # where each input from the hub or another campaign is kept
    own_folder: bool = False  # it runs in a mirror of `workdir`, which other stages share
    like: tuple[str, ...] = ()  # the stages whose command it is a copy of
    predates: tuple[str, ...] = ()  # keys that the release which froze it lacked, or filled in differently


def stored_form(version: StageVersion) -> Record:
    written = version.model_copy(update={"stage": version.stage.undecided()})
    return written.model_dump(mode="json", exclude={"revision"})


def split_additions(
    stored: Record, model: type[Model] = StageVersion, path: str = ""
) -> tuple[Record, Record]:
    """The fields that the first release knows, and the others. Its running jobs refuse any that is new."""
    first, added, nested = dict[str, Any](), dict[str, Any](), _nested_models(model)
    for name, value in stored.items():
        inner, container = nested.get(name, (None, tuple))
        place, more = f"{path}.{name}".lstrip("."), {}
        if name not in _DEFAULTS.get(path, {}) and not model.model_fields[name].is_required():
            added[name] = value
        elif inner is None or value is None or container is tuple:
            first[name] = value
        elif container is dict:
            parts = {key: split_additions(each, inner, place) for key, each in value.items()}
            first[name] = {key: part[0] for key, part in parts.items()}
            more = {key: part[1] for key, part in parts.items() if part[1]}
        else:
            first[name], more = split_additions(value, inner, place)
        if more:
            added[name] = more
    return first, added


def with_additions(first: Record, added: Record) -> Record:
    """Undoes `split_additions`."""
    both = {name for name in first.keys() & added.keys() if isinstance(first[name], dict)}
    return first | added | {name: with_additions(first[name], added[name]) for name in both}


def read_choice(stored: Record) -> BestChoice:
    return BestChoice.model_validate(_completed(stored, BestChoice, "choice"))


def read_version(stored: Record, revision: int) -> StageVersion:
    """Fields that this release does not know are passed over."""
    fields = {**_completed(stored, StageVersion, ""), "revision": revision}
    predates = list(fields.get("predates", ()))
    if "adapter" not in stored["stage"]:
        predates.append("adapter")
    if "submitter" not in stored:  # which only earlier releases leave out
        predates += ["site", "watchdog", "checkpoints"]
    fields["predates"] = tuple(dict.fromkeys(predates))
    return StageVersion.model_validate(fields)


def _completed(stored: Record, model: type[Model], path: str) -> Record:
    """The fields that the model knows, at every depth, with format 1's defaults for those left out."""
    known = _field_names(model)
    fields = {name: value for name, value in (_DEFAULTS.get(path, {}) | stored).items() if name in known}
    for name, (inner, container) in _nested_models(model).items():
        value, place = fields.get(name), f"{path}.{name}".lstrip(".")
        if value is None:
            continue
        if container is dict:
            fields[name] = {key: _completed(each, inner, place) for key, each in value.items()}
        elif container is tuple:
            fields[name] = [_completed(each, inner, place) for each in value]
        else:
            fields[name] = _completed(value, inner, place)
    return fields


@functools.cache
def _field_names(model: type[Model]) -> frozenset[str]:
    return frozenset(model.model_fields)


@functools.cache
def _nested_models(model: type[Model]) -> dict[str, tuple[type[Model], Any]]:
    """Each field that holds models: their type, and the type of the container that they are in, if any."""
    return {
        name: (inner, typing.get_origin(field.annotation))
        for name, field in model.model_fields.items()
        for inner in (field.annotation, *typing.get_args(field.annotation))
        if isinstance(inner, type) and issubclass(inner, Model)
    }
