"""Rules that hold for all of the source."""

import ast
import collections
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def modules():
    files = [
        file for folder in ("campaign", "providers", "recipes") for file in (ROOT / folder).rglob("*.py")
    ]
    names = [file.relative_to(ROOT) for file in files]
    trees = {
        str(name): ast.parse((ROOT / name).read_bytes())
        for name in names
        if {"build", ".venv"}.isdisjoint(name.parts)
    }
    assert len(trees) > 100
    return trees


def test_no_class_name_is_defined_twice(modules):
    files = collections.defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(name)
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


def test_every_module_has_a_docstring(modules):
    assert [name for name, tree in modules.items() if not ast.get_docstring(tree)] == []
