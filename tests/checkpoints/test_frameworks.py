"""A framework from another package, written as the manual shows it."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from campaign.frameworks import registry

ROOT = Path(__file__).parents[2]
PROGRAM = """
from pathlib import Path
from campaign.checkpoints.layouts import scan
from campaign.logs.progress import ProgressReader
from campaign.spec.section_keys import CheckpointKeys

print([(found.step, found.layout, found.flaw) for found in scan(Path("out"), "auto", {}).others])
print([(each.step, each.loss) for each in ProgressReader().feed(b"tick 7 J=2.5\\ntick 8 J=?\\n")])
for name in ("acme", "broken", "acne"):
    try:
        print(CheckpointKeys(layout=name).layout)
    except ValueError as error:
        print(error.errors()[0]["msg"])
"""


def test_another_package_adds_a_layout_and_a_step_line_and_a_broken_one_harms_nobody(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.DOTALL)[1]
    for name, text in {
        "acme_campaign.py": example,
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": (
            "[campaign.frameworks]\nacme = acme_campaign:FRAMEWORK\nbroken = no_such_module:FRAMEWORK\n"
        ),
        "out/snap.5/DONE": "",
        "out/snap.6/weights": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found, readings, accepted, broken, unknown = done.stdout.splitlines()
    assert found == "[(5, 'acme', None), (6, 'acme', 'it has no DONE')]"
    assert (readings, accepted) == ("[(7, 2.5)]", "acme")
    assert "does not load from no_such_module:FRAMEWORK" in broken
    assert "acme" in unknown


def test_the_built_in_frameworks_are_entry_points_too():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][registry.GROUP]
    assert declared == {name: f"campaign.frameworks.{name}:FRAMEWORK" for name in registry.BUILT_IN}
    assert tuple(registry.installed())[: len(declared)] == registry.BUILT_IN
