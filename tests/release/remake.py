"""Remakes `recorded/` with the release: `python -m tests.release.remake CHECKOUT [PART...]`.

CHECKOUT is a clean checkout of the release, installed with all extras in CHECKOUT/.venv.
"""

import argparse
import importlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.release.archive import RECORDED

RELEASE = "7a364f5"
PARTS = ("projects", "surface", "nodes")


def released_python(checkout):
    python = checkout / ".venv/bin/python"
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    if subprocess.check_output(describe, cwd=checkout, text=True).strip() != RELEASE:
        raise SystemExit(f"{checkout} is not a clean checkout of {RELEASE}")
    where = subprocess.check_output([python, "-Pc", "import campaign; print(campaign.__file__)"], text=True)
    if not Path(where).is_relative_to(checkout):
        raise SystemExit(f"{python} imports campaign from {where.strip()}, and not from the checkout")
    return python


def as_text(value, indent=""):
    """JSON in which whatever is short stays on one line, so that it can be read and compared."""
    line = json.dumps(value)
    if len(line) <= 100 or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_text(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {as_text(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    given = parser.parse_args()
    python = released_python(given.checkout.resolve())
    os.environ.update(PATH=f"{python.parent}:{os.environ['PATH']}", LOGNAME="someone", USER="someone")
    for part in given.parts or PARTS:
        with tempfile.TemporaryDirectory() as work:
            maker = importlib.import_module(f"tests.release.make_{part}")
            for name, value in maker.make(python, Path(work).resolve()).items():
                (RECORDED / f"{name}.json").write_text(as_text(value) + "\n")


if __name__ == "__main__":
    main()
