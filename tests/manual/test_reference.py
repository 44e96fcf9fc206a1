"""The generated pages are those of today's code, and the site builds with no broken link."""

import json
import shutil
import subprocess
import sys

import pytest
import typer

from campaign.cli import main
from manual import reference
from manual.markdown import table

ROOT = reference.FOLDER.parents[1]


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_generated_page_is_up_to_date(page):
    assert (reference.FOLDER / page).read_text() == reference.render(page), "run `make docs`"


def test_every_command_is_in_one_group():
    grouped = [name for group in main.GROUPS.values() for name in group]
    assert sorted(grouped) == sorted(typer.main.get_command(main.app).commands)


def test_text_from_the_code_stays_text_in_a_table():
    text = table(("A", "Unused", "B"), [("`int | None`", "", "a <b>\nor *c*|d")])
    assert text.splitlines() == ["| A | B |", "|---|---|", r"| `int or None` | a &lt;b> or \*c\*&#124;d |"]


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_the_site_builds_and_its_search_finds_the_examples(tmp_path):
    built = build(ROOT, tmp_path)
    assert built.returncode == 0, built.stderr
    index = json.loads((tmp_path / "search" / "search_index.json").read_text())
    assert {"index.html", "tutorial.html", "examples/trl.html"} <= {
        page["location"] for page in index["docs"]
    }


def test_a_link_to_a_missing_example_or_heading_fails_the_build(tmp_path):
    for name in ("docs", "examples", "manual"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("runs", "__pycache__"))
    for name in ("README.md", "CONTRIBUTING.md", "LICENSE", "mkdocs.yml"):
        shutil.copy(ROOT / name, tmp_path)
    with open(tmp_path / "docs" / "install.md", "a") as page:
        page.write("\n[a](../examples/trl/gone.py) [b](sites.md#no-such-heading)\n")
    built = build(tmp_path, tmp_path / "site")
    assert (built.returncode, "gone.py" in built.stderr, "no-such-heading" in built.stderr) == (1, True, True)
