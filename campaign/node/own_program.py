"""Runs a program of ours under a stage's Python: `python own_program.py MODULE ARGS`.

That Python need not have this package, or what it depends on. So the package is taken from beside this file,
and nothing else of this installation gets on the import path, where it could hide the stage's own torch.
"""

import importlib
import os
import sys
import types

# Their `__init__` is passed over, since it imports more than the programs need.
_PACKAGES = ("campaign", "campaign.train")


def main(module: str, *arguments: str) -> int:
    installation = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    for name in _PACKAGES:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [os.path.join(installation, *name.split("."))]
    return int(importlib.import_module(module).main(*arguments))


if __name__ == "__main__":
    sys.path[0] = os.getcwd()
    sys.exit(main(*sys.argv[1:]))
