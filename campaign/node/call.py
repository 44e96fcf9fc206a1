"""Runs a `function` or `recipe` stage in one rank: `python call.py MODULE:NAME ARGUMENTS_JSON`."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

_RARELY = 1_000_000  # new objects between two garbage collections


def import_quickly(module: str) -> Any:
    """Collects garbage rarely meanwhile, which saves a quarter of the import of torch and transformers."""
    usual, *older = gc.get_threshold()
    gc.set_threshold(_RARELY, *older)
    imported = importlib.import_module(module)
    if gc.get_threshold()[0] == _RARELY:  # or else the module has chosen its own
        gc.set_threshold(usual)
    return imported


def paths_asked_for(function: Any) -> dict[str, Path]:
    """A parameter named like an input or an output receives its path."""
    return {
        name: Path(os.environ[variable])
        for name in inspect.signature(function).parameters
        for variable in (f"CAMPAIGN_OUTPUT_{name.upper()}", f"CAMPAIGN_INPUT_{name.upper()}")
        if variable in os.environ
    }


def main(target: str, arguments: str) -> None:
    sys.path[0] = os.getcwd()
    module, _, name = target.partition(":")
    function: Any = functools.reduce(getattr, name.split("."), import_quickly(module))
    function(**{**paths_asked_for(function), **json.loads(arguments)})


if __name__ == "__main__":
    main(*sys.argv[1:])
