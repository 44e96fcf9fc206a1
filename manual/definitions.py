"""Reads a class or function from its source, since the comments beside its fields are not in the object."""

import ast
import inspect
import itertools
import re
import textwrap
from typing import Any, NamedTuple


class Field(NamedTuple):
    name: str
    annotation: str  # this and the next two are empty if it has none
    default: str
    comment: str


def _parse(definition: Any) -> tuple[Any, list[str]]:
    source = textwrap.dedent(inspect.getsource(definition))
    return ast.parse(source).body[0], source.splitlines()


def own_docstring(definition: Any) -> str:
    """Neither an inherited one, nor the one that `dataclass` makes up."""
    return ast.get_docstring(_parse(definition)[0]) or ""


def _comment(statement: ast.stmt, lines: list[str]) -> str:
    """The one beside it, or else those just above it."""
    if beside := re.search(r"  # (.*)", lines[(statement.end_lineno or 1) - 1]):
        return beside[1]
    above = itertools.takewhile(lambda line: line.lstrip().startswith("#"), lines[statement.lineno - 2 :: -1])
    return " ".join(line.lstrip("# ") for line in reversed(list(above)))


def own_fields(cls: type) -> list[Field]:
    node, lines = _parse(cls)
    fields = []
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign):
            name, annotation = ast.unparse(statement.target), ast.unparse(statement.annotation)
        elif isinstance(statement, ast.Assign):
            name, annotation = ast.unparse(statement.targets[0]), ""
        else:
            continue
        if not name.startswith("_"):
            default = ast.unparse(statement.value) if statement.value else ""
            fields.append(Field(name, annotation, default, _comment(statement, lines)))
    return fields


def _signature(node: ast.FunctionDef, name: str) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if "property" in map(ast.unparse, node.decorator_list):
        return name + returns.replace(" ->", ":")
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    return f"{name}({arguments}){returns}"


def signature(definition: Any) -> str:
    """How a function is called, or a class with a constructor of its own. Empty for another class."""
    node = _parse(definition)[0]
    if isinstance(node, ast.ClassDef):
        node = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
    return _signature(node, definition.__name__) if node else ""


def own_methods(cls: type) -> dict[str, str]:
    """The docstring of each public method, by its signature."""
    return {
        _signature(node, node.name): ast.get_docstring(node) or ""
        for node in _parse(cls)[0].body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith(("_", "test_"))
    }
