"""Finds the installed frameworks. Packages are searched once in a process, so a relaunch pays nothing."""

import functools
import logging
import re
from collections.abc import Mapping

from campaign.base.errors import BadInput
from campaign.frameworks.protocol import Adapter, CheckpointLayout, Framework
from campaign_providers.registry import PluginError, Registry

log = logging.getLogger(__name__)

GROUP = "campaign.frameworks"
# Where several layouts fit a checkpoint equally well, the first wins.
BUILT_IN = (
    "marker",
    "hf",
    "torchtitan",
    "megatron",
    "deepspeed",
    "lightning",
    "verl",
    "nemo",
    "olmo",
    "orbax",
    "llmc",
    "composer",
    "accelerate",
)

_PLUGINS = Registry("framework", GROUP, Framework, {name: f"{GROUP}.{name}:FRAMEWORK" for name in BUILT_IN})


def _load(name: str) -> Framework:
    try:
        framework = _PLUGINS.load(name)
        if framework.layout and not re.compile(framework.layout.name_pattern).groups:
            raise re.error("its name_pattern has no group for the step")
    except PluginError as error:
        raise BadInput(str(error)) from None
    except re.error as error:
        raise BadInput(f"the framework {name} does not load: {error}") from None
    return framework


@functools.cache
def installed() -> Mapping[str, Framework]:
    """The frameworks by name, the built-in ones first. One that does not load is left out."""
    frameworks = {}
    for name in names():
        try:
            frameworks[name] = _load(name)
        except BadInput as error:
            log.warning("Going on without a framework: %s.", error)
    return frameworks


@functools.cache
def layouts() -> Mapping[str, CheckpointLayout]:
    """The installed checkpoint layouts by name."""
    return {name: framework.layout for name, framework in installed().items() if framework.layout}


def find_layout(name: str) -> CheckpointLayout:
    """The layout of this name, or an error that says why there is none."""
    if name in layouts():
        return layouts()[name]
    if name in names():
        _load(name)
        raise BadInput(f"the framework {name} has no checkpoint layout")
    raise BadInput(f"the checkpoint layout {name} is not installed: there are {', '.join(layouts())}")


def adapters() -> Mapping[str, Adapter]:
    """The installed adapters by name."""
    return {name: framework.adapter for name, framework in installed().items() if framework.adapter}


def names() -> list[str]:
    """The name of every framework, without loading any."""
    return _PLUGINS.names()
