"""Catches a script that sets a variable for a library that it has yet to import, as in

    os.environ["OMP_NUM_THREADS"] = "4"
    import torch

The parent has imported the library without it, so such a rank has to start again, cold.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable
from typing import Any

from campaign.node.warm.preload import READ_NATIVELY, Preloaded


def watch(preloaded: Preloaded, start_cold: Callable[[str], None]) -> None:
    kind: Any = type(os.environ)
    put, pid, inherited = kind.__setitem__, os.getpid(), preloaded.modules

    def watched_put(environ: Any, key: Any, value: Any) -> None:
        before = environ.get(key)
        put(environ, key, value)
        name = os.fsdecode(key)
        reader = "torch" if READ_NATIVELY.fullmatch(name) else preloaded.reads.get(name)
        if reader not in inherited or value == before or os.getpid() != pid:
            return
        if not _has_begun(inherited) and not _has_imported(str(reader), inherited):
            start_cold(f"the script sets {name} before it imports {reader} (set it in the stage's `env`)")

    kind.__setitem__ = watched_put


def _frames() -> list[types.FrameType]:
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


def _has_begun(inherited: set[str]) -> bool:
    """Whether the ranks have met, or a preloaded library is at work."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return True
    callers = (str(frame.f_globals.get("__name__")) for frame in _frames())
    plumbing = ("os", "collections", "_collections_abc", "importlib", "runpy")
    return any(name in inherited and not name.startswith(("_frozen", *plumbing)) for name in callers)


def _has_imported(package: str, inherited: set[str]) -> bool:
    """Whether any of the script's own code holds something from the package."""
    modules = [module for name, module in list(sys.modules.items()) if name not in inherited]
    scopes = [getattr(module, "__dict__", {}) for module in modules]
    scopes += [frame.f_locals for frame in _frames() if frame.f_globals.get("__name__") == "__main__"]
    return any(_home(value) == package for scope in scopes for value in list(scope.values()))


def _home(value: object) -> str:
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0]
    named = issubclass(type(value), (type, types.FunctionType, types.BuiltinFunctionType))
    return str(value.__module__).partition(".")[0] if named else ""
