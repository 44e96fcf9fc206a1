"""A shim's imports are part of every restart."""

import subprocess
import sys
from pathlib import Path

import pytest

from campaign import node

NODE = Path(node.__file__).parent


@pytest.mark.parametrize("module", ["shim", "warm.client", "shim, campaign.node.command"])
def test_a_shim_imports_nothing_slow(module):
    code = f"import sys; sys.path.append({str(NODE.parents[1])!r}); import campaign.node.{module}"
    done = subprocess.run(
        [sys.executable, "-ISc", f"{code}; print(*sys.modules)"], capture_output=True, text=True
    )
    assert "campaign.node.wire" in done.stdout.split()
    assert {"logging", "typing", "subprocess", "threading", "dataclasses", "contextlib"}.isdisjoint(
        done.stdout.split()
    )
