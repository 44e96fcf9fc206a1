"""What node code may import: shims are on the restart path, and running agents load some modules late."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from campaign import node

NODE = Path(node.__file__).parent

# What an agent of the first release has in memory when it loads the others from a newer install.
RELEASED_NAMES = {
    "campaign.node.wire": {"Channel", "Message", "agent_address", "encode"},
    "campaign.node.processes": {"stat_fields"},
}
LOADED_EARLY = {f"campaign.node.{name}" for name in ("agent", "names", "probe", "ranks", "traffic")}


@pytest.mark.parametrize("module", ["shim", "warm.client", "shim, campaign.node.command"])
def test_a_shim_imports_nothing_slow(module):
    code = f"import sys; sys.path.append({str(NODE.parents[1])!r}); import campaign.node.{module}"
    done = subprocess.run(
        [sys.executable, "-ISc", f"{code}; print(*sys.modules)"], capture_output=True, text=True
    )
    assert "campaign.node.wire" in done.stdout.split()
    assert {"logging", "typing", "subprocess", "threading", "dataclasses", "contextlib"}.isdisjoint(done.stdout.split())


@pytest.mark.parametrize(
    "module",
    ["unpacking", "variables", "command", "warm/keeper", "warm/link", "storage", "diagnostics", "threads"],
)
def test_a_module_that_is_loaded_late_needs_nothing_new_of_those_loaded_early(module):
    for statement in ast.parse((NODE / f"{module}.py").read_text()).body:
        if isinstance(statement, ast.ImportFrom):
            names = {alias.name for alias in statement.names}
            assert names <= RELEASED_NAMES.get(statement.module, names)
            assert LOADED_EARLY.isdisjoint(
                [statement.module, *(f"{statement.module}.{name}" for name in names)]
            )


def test_the_names_that_released_agents_ask_for_are_there():
    from campaign.node.unpacking import LocalCopy, NotUnpacked
    from campaign.node.variables import copy_folder
    from campaign.node.warm.keeper import Keeper

    assert all(map(callable, (Keeper, LocalCopy, NotUnpacked, copy_folder)))
