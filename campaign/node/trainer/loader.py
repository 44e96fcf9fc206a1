"""Installs a framework's adapter when the trainer imports that framework."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .protocol import AdapterEntry, read_settings

if TYPE_CHECKING:
    from .job import TrainerJob


def watch_imports() -> None:
    """A warm rank has imported its framework already."""
    settings = read_settings()
    if entries := settings.get("adapters"):
        watcher = _ImportWatcher({module: entry for entry in entries for module in entry["modules"]})
        for name in [name for name in watcher.awaited if name in sys.modules]:
            watcher.install(name)
        sys.meta_path.insert(0, watcher)


class _ImportWatcher:
    """Finds nothing itself. It lets the other finders do so, and hears when their module has been run."""

    def __init__(self, awaited: dict[str, AdapterEntry]) -> None:
        self.awaited = awaited
        self._jobs: dict[str, TrainerJob] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.awaited or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ThenInstall(spec.loader, self)  # type: ignore[assignment]
        return spec

    def install(self, name: str) -> None:
        entry = self.awaited.pop(name, None)
        if entry is None:
            return
        from .job import TrainerJob  # only now, since every Python of an attempt loads this file

        job = self._jobs.setdefault(entry["name"], TrainerJob(entry["name"]))
        with job.guard(f"adapt {name}"):
            _load(entry).install(sys.modules[name], job)


class _ThenInstall:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.install(name)


def _load(entry: AdapterEntry) -> ModuleType:
    name, path = f"_campaign_adapter_{entry['name']}", entry["path"]
    if name not in sys.modules:
        file = os.path.join(path, "__init__.py") if os.path.isdir(path) else path
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is not Python")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
