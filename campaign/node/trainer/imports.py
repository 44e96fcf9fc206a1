"""Tells which of the adapters' heavy modules a trainer has imported, for the warm parent to preload."""

from __future__ import annotations

import importlib.machinery
import os
import sys

from .protocol import AttemptSettings

_PATH_AT_START = list(sys.path)  # the hook imports this before the script runs
_INSTALLED = tuple(os.path.join(entry, "") for entry in _PATH_AT_START if entry.endswith("-packages"))
_WANT_TO_BE_FIRST = ("unsloth",)  # these patch a framework as it is imported


def preloadable(settings: AttemptSettings) -> list[str]:
    """Those that a parent would import just as this process did. If one would differ, there are none."""
    in_use = (each for each in settings.get("adapters", []) if sys.modules.keys() & each["modules"])
    offered = [name for entry in in_use for name in entry.get("preload", [])]
    imported = [name for name in dict.fromkeys(offered) if name in sys.modules]
    if any(name in sys.modules for name in _WANT_TO_BE_FIRST):
        return []
    # A script that extends `sys.path` may take one of these, or what they import, from a folder of its own.
    added = tuple(os.path.join(os.path.abspath(entry), "") for entry in set(sys.path) - set(_PATH_AT_START))
    for name, module in list(sys.modules.items()) if imported else ():
        if "." not in name and _shadows(name, getattr(module, "__dict__", {}).get("__file__"), added):
            return []
    return imported


def _shadows(package: str, file: object, added: tuple[str, ...]) -> bool:
    """Whether it came from an added folder, in the place of one that is installed."""
    if not isinstance(file, str) or not file.startswith(added) or file.startswith(_INSTALLED):
        return False
    found = importlib.machinery.PathFinder.find_spec(package, _PATH_AT_START)
    return bool(found and found.origin and found.origin != file)
