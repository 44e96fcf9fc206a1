"""Finds the installed frameworks. Packages are searched once in a process, so a relaunch pays nothing."""

import functools
import logging
import re
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

from campaign.base.errors import BadInput
from campaign.frameworks.protocol import CheckpointLayout, Framework

log = logging.getLogger(__name__)

GROUP = "campaign.frameworks"
# Listed here as well as in our package's metadata, which in an editable install may be older than the code.
# Where several layouts fit a checkpoint equally well, the first wins.
BUILT_IN = ("marker", "hf", "torchtitan", "megatron", "deepspeed", "lightning")


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    points = {name: EntryPoint(name, f"{GROUP}.{name}:FRAMEWORK", GROUP) for name in BUILT_IN}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        if points.setdefault(point.name, point).value != point.value:
            log.warning(f"The framework {point.value} is not used, as the name {point.name} is taken.")
    return points


def _load(point: EntryPoint) -> Framework:
    try:
        framework = point.load()
        layout = framework.layout if isinstance(framework, Framework) else None
        if layout and not re.compile(layout.name_pattern).groups:
            raise ValueError("its name_pattern has no group for the step")
    except Exception as error:  # another package's code
        raise BadInput(f"the framework {point.name} does not load from {point.value}: {error}") from None
    if not isinstance(framework, Framework):
        raise BadInput(f"the entry point {point.value} is not a Framework")
    return framework


@functools.cache
def installed() -> Mapping[str, Framework]:
    """The frameworks by name, the built-in ones first. One that does not load is left out."""
    frameworks = {}
    for name, point in _entry_points().items():
        try:
            frameworks[name] = _load(point)
        except BadInput as error:
            log.warning(f"Going on without a framework: {error}.")
    return frameworks


@functools.cache
def layouts() -> Mapping[str, CheckpointLayout]:
    """The installed checkpoint layouts by name."""
    return {name: framework.layout for name, framework in installed().items() if framework.layout}


def find_layout(name: str) -> CheckpointLayout:
    """The layout of this name, or an error that says why there is none."""
    if name in layouts():
        return layouts()[name]
    if name in _entry_points():
        _load(_entry_points()[name])
        raise BadInput(f"the framework {name} has no checkpoint layout")
    raise BadInput(f"the checkpoint layout {name} is not installed: there are {', '.join(layouts())}")


def names() -> list[str]:
    """The name of every framework, without loading any."""
    return list(_entry_points())
