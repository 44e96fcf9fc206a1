"""Finds plugins by name: schedulers, launchers and the like, which packages declare as entry points.

Reading entry points opens a file of every installed package, which is slow on a parallel file system. So
a process reads them at most once, and `Registry.load` does not read them at all for a built-in name. That
also keeps a queued job working when an editable install's code is newer than its entry points.
"""

import functools
import logging
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

log = logging.getLogger(__name__)

OWN_PACKAGE = "parsl-campaign"

T = TypeVar("T")


class PluginError(ValueError):
    """A plugin is missing or broken, or two have one name. The message says which."""


class PluginEntry(NamedTuple):
    """One entry point."""

    group: str
    name: str
    target: str  # module:attribute
    package: str

    def __str__(self) -> str:
        return f"{self.target} in the package {self.package}"


@functools.cache
def entry_points() -> tuple[PluginEntry, ...]:
    """All that installed packages declare in a `campaign.*` group."""
    from importlib.metadata import distributions

    found: dict[str, list[PluginEntry]] = {}
    for distribution in distributions():
        try:
            if points := [p for p in distribution.entry_points if p.group.startswith("campaign.")]:
                package = distribution.name.lower().replace("_", "-")
                declared = [PluginEntry(p.group, p.name, p.value.replace(" ", ""), package) for p in points]
                found.setdefault(package, declared)  # of two copies, Python imports the first on the path
        except Exception as error:  # damage to one package must not hide the others
            log.warning(
                "Cannot read the entry points of a package in %s: %s", distribution.locate_file(""), error
            )
    return tuple(point for points in found.values() for point in points)


class Registry(Generic[T]):
    """The plugins of one entry point group. Each is an instance of `expected`.

    `builtin` repeats this package's own entry points, as name to `module:attribute`.
    """

    def __init__(self, noun: str, group: str, expected: type[T], builtin: Mapping[str, str] = {}) -> None:
        self.noun = noun
        self.group = group
        self.expected = expected
        self.builtin = builtin

    def names(self) -> list[str]:
        """The built-in names, then the others in alphabetical order. Loads no plugin."""
        installed = sorted(point.name for point in entry_points() if point.group == self.group)
        return list(dict.fromkeys([*self.builtin, *installed]))

    def load(self, name: str) -> T:
        """For a name that a run has stored. A package installed since cannot take over a built-in name."""
        if name in self.builtin:
            return self._import(PluginEntry(self.group, name, self.builtin[name], OWN_PACKAGE))
        return self.choose(name)

    def choose(self, name: str) -> T:
        """For a name that a user has just given. Refuses one that two packages declare."""
        declared = [point for point in entry_points() if (point.group, point.name) == (self.group, name)]
        if name in self.builtin:
            others = [point for point in declared if point.package != OWN_PACKAGE]
            declared = [PluginEntry(self.group, name, self.builtin[name], OWN_PACKAGE), *others]
        if not declared:
            raise PluginError(
                f"unknown {self.noun} {name!r}: no installed package declares it under {self.group}; "
                f"install the one that does, or choose from {', '.join(self.names())}"
            )
        if len({point.target for point in declared}) > 1:
            both = " and ".join(map(str, declared))
            raise PluginError(f"the {self.noun} {name} is declared more than once, as {both}; uninstall one")
        return self._import(declared[0])

    def working(self) -> Iterator[tuple[str, T]]:
        """Every plugin that loads, those of other packages first. A broken one is logged and left out."""
        for name in sorted(self.names(), key=lambda name: name in self.builtin):
            try:
                yield name, self.load(name)
            except PluginError as error:
                log.warning("Ignoring a plugin: %s", error)

    def _import(self, point: PluginEntry) -> T:
        try:
            plugin = pkgutil.resolve_name(point.target.partition("[")[0])  # without any [extras]
        except (Exception, SystemExit) as error:  # another package's code
            raise PluginError(
                f"the {self.noun} {point.name} does not load from {point}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(plugin, self.expected):
            raise PluginError(f"the {self.noun} {point.name} is not a {self.expected.__name__}: see {point}")
        return plugin
