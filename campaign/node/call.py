"""Runs a `function` or `recipe` stage in one rank: `python call.py MODULE:NAME ARGUMENTS_JSON`."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any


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
    function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    function(**{**paths_asked_for(function), **json.loads(arguments)})


if __name__ == "__main__":
    main(*sys.argv[1:])
