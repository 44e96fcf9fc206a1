"""How two versions of a stage differ, and what the difference touches."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from campaign.base.durations import format_duration
from campaign.spec.requests import job_request
from campaign.spec.stage import Budget, Input, Stage

_RESULT = ("command", "function", "recipe", "arguments", "env", "launch", "inputs", "outputs")
_DURATIONS = (
    "notify.stalled_after",
    "walltime",
    "min_walltime",
    "grace",
    "exclude_for",
    "pair_test",
    "checkpoints.every",
    "watchdog.",
    "site.node_mtbf",
)
_ABSENT = object()


def describe_changes(old: Stage, new: Stage) -> list[str]:
    """One line for each key that differs, such as `with.lr: 0.002 -> 1e-05`."""
    if old.sweep != new.sweep:
        return ["now has variants" if new.sweep else "has no variants any more"]
    before, after = _as_written(old), _as_written(new)
    if old.site.name != new.site.name:  # the rest of the site follows from that
        before["site"], after["site"] = old.site.name, new.site.name
    return list(_differences(before, after, ""))


def describe_budget_change(old: Budget, new: Budget) -> list[str]:
    return list(_differences(old.model_dump(), new.model_dump(), "budget"))


def alters_result(old: Stage, new: Stage) -> bool:
    """Whether what `old` committed may differ from what `new` would."""
    before, after = (stage.model_dump(mode="json", include=set(_RESULT)) for stage in (old, new))
    for source in (*before["inputs"].values(), *after["inputs"].values()):
        (source["best"] or {}).pop("assumed", None)
    return not _same(before, after)


def alters_allocation(old: Stage, new: Stage) -> bool:
    """Whether a job queued for `old` is not the one that `new` would ask for."""
    before, after = (job_request(s, name="", command=(), log=Path(), workdir=Path()) for s in (old, new))
    return before != after or old.site.scheduler != new.site.scheduler


def relocated(stage: Stage, old: Path, new: Path) -> Stage:
    """The stage as it reads once its campaign's folder has moved."""

    def move(place: str | None) -> str | None:
        return str(new / Path(place).relative_to(old)) if place and Path(place).is_relative_to(old) else place

    inputs = {
        name: source.model_copy(update={"location": move(source.location)})
        if source.kind == "path"
        else source
        for name, source in stage.inputs.items()
    }
    checkpoints = stage.checkpoints.model_copy(update={"path": move(stage.checkpoints.path)})
    return stage.model_copy(update={"inputs": inputs, "checkpoints": checkpoints})


def describe_input(source: Input) -> str:
    """The input as a user would write it, or what it is chosen by."""
    if best := source.best:
        return f"{source.stage}.{source.output} with the {best.goal} {best.reference}"
    return {
        "output": f"{source.stage}.{source.output}",
        "checkpoint": f"{source.stage}@{source.step}",
        "every": f"{source.stage}@every:{source.step}",
        "path": f"{source.location}",
        "globus": f"globus://{source.location}",
        "hub": f"hf://{source.location}",
    }[source.kind]


def _as_written(stage: Stage) -> dict[str, Any]:
    stage = stage.undecided()
    keys = stage.model_dump(mode="json", exclude={"variant"})
    if stage.sweep:  # each variant that comes or goes has its own line
        keys["after"] = []
    del keys["site"]["scrontab"]  # which changes nothing that runs
    keys["inputs"] = {
        name: f"{describe_input(i)}{', by default' if i.best and i.best.assumed else ''} "
        f"({i.type or 'any type'})"
        for name, i in stage.inputs.items()
    }
    for output in keys["outputs"].values():
        output["from"] = output.pop("place")
    return {"with" if key == "arguments" else key: value for key, value in keys.items()}


def _same(old: Any, new: Any) -> bool:
    """Equality in which 1 is 1.0 but is not true."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(
                old.get(name, _ABSENT), new.get(name, _ABSENT), f"{key}.{name}".lstrip(".")
            )
    elif not _same(old, new):
        yield f"{key}: {_show(old, key)} -> {_show(new, key)}"


def _show(value: Any, key: str) -> str:
    if value is _ABSENT or (value is None and not key.startswith("with.")):
        return "(unset)"
    if isinstance(value, int | float) and key.startswith(_DURATIONS):
        return "off" if value == 0 and key.startswith("watchdog.") else format_duration(value)
    if key == "budget.node_hours":
        return f"{value:.12g}"
    if isinstance(value, str) and value.isprintable() and value.strip() == value != "":
        return json.dumps(value) if key.startswith("with.") and value[0].isdigit() else value
    return json.dumps(value, ensure_ascii=False)
