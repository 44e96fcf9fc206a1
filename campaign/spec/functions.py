"""Checks a `function` stage against its source, without running any of the user's code."""

import ast
import functools
import importlib.machinery
import importlib.util
import logging
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from campaign.spec import values
from campaign.spec.problems import Problems, advice, spelled
from campaign.spec.site import Site
from campaign.spec.tree import Bare, Keys, locate, to_python

log = logging.getLogger(__name__)

_KINDS: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "path": (str,),
    "list": (list,),
    "tuple": (list,),
    "dict": (dict,),
    "none": (type(None),),
}


def function_name(typed: str) -> str:
    """`package.module:name`, which may also be written `package/module.py:name`."""
    module, colon, name = (part.strip() for part in typed.rpartition(":"))
    if module.endswith(".py"):
        module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if colon and re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) and all(map(str.isidentifier, name.split("."))):
        return f"{module}:{name}"
    likely = ":".join(typed.rsplit(".", 1)) if not colon and "." in typed and ".py" not in typed else None
    raise ValueError("expected package.module:name" + (f"; did you mean {likely}?" if likely else ""))


def find_source(module: str, folder: Path, env: Mapping[str, str]) -> str | None:
    """The file that `module` would come from; empty if it has none, and None if it is not found."""
    extra = [str(folder / entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    top, *rest = module.split(".")
    origin, locations = _look_in([str(folder), *extra, *sys.path], top)
    if not origin:
        try:
            spec = importlib.util.find_spec(top)  # built in, or installed in editable mode
        except (ImportError, ValueError) as error:
            log.debug("Cannot find the module %s: %r", top, error)
            spec = None
        if spec:
            origin, locations = spec.origin or "", [*locations, *(spec.submodule_search_locations or ())]
    for part in rest:
        if origin and not locations:
            return ""  # a module that makes its own submodules, as os does
        origin, locations = _look_in(locations, part)
    return origin


def _look_in(folders: list[str], name: str) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of its submodules."""
    namespace = []
    for folder in folders:
        base = os.path.join(folder, name)
        if os.path.isfile(package := os.path.join(base, "__init__.py")):
            return package, [base]
        for suffix in importlib.machinery.all_suffixes():
            if os.path.isfile(base + suffix):
                return base + suffix, []
        if os.path.isdir(base):
            namespace.append(base)
    return "" if namespace else None, namespace


@functools.lru_cache(maxsize=16)
def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each name that a module binds at its top level, with what binds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name, child
        elif isinstance(child, ast.alias):
            yield (child.asname or child.name).partition(".")[0], child
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, child
        else:
            yield from _bindings(child)


def find_definition(
    function: str, folder: Path, site: Site, env: Mapping[str, str]
) -> ast.FunctionDef | None:
    """The function's `def`, where that alone decides its signature. Raises if it surely cannot be called."""
    module, _, name = function.partition(":")
    same_python = not (site.python or site.modules or site.setup)
    file = find_source(module, folder, {**site.env, **env})
    if file is None and same_python:
        near = advice(module, (path.stem for path in folder.glob("*.py")))
        raise ValueError(f"there is no module {module} in {folder} or on Python's path{near}")
    if not file or not file.endswith(".py"):
        return None
    try:
        bindings = list(_bindings(_parse(Path(file).read_bytes())))
    except SyntaxError as error:
        if same_python:
            raise ValueError(f"{file}:{error.lineno} does not parse: {error.msg}") from None
        log.debug("%s does not parse here, but the site's Python may be newer: %s", file, error)
        return None
    except (OSError, RecursionError) as error:
        log.debug("Cannot read %s, so its arguments are not checked: %r", file, error)
        return None
    head = name.partition(".")[0]
    found = [node for bound, node in bindings if bound == head]
    if not found and not any(bound in ("*", "__getattr__") for bound, _ in bindings):
        functions = [bound for bound, node in bindings if isinstance(node, ast.FunctionDef)]
        raise ValueError(f"{file} defines no function {head}{advice(head, functions)}")
    if len(found) == 1 and head == name and isinstance(found[0], ast.FunctionDef):
        return None if found[0].decorator_list else found[0]
    return None


def check_call(definition: ast.FunctionDef, stage: Keys, paths: Collection[str], problems: Problems) -> Keys:
    """The stage's `with`, as the function takes it. `paths` are the names of its inputs and outputs."""
    signature = definition.args
    positional = [*signature.posonlyargs, *signature.args]
    parameters = {parameter.arg: parameter for parameter in (*signature.args, *signature.kwonlyargs)}
    required = [parameter.arg for parameter in positional[: len(positional) - len(signature.defaults)]]
    required += [
        p.arg for p, given in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not given
    ]
    supplied = {name.replace("-", "_") for name in paths}
    given = stage.section("with")
    arguments = Keys(given.place)
    before = problems.count
    for typed, value in given.items():
        place = given.places[typed]
        name = typed if signature.kwarg else spelled(typed, parameters)
        if name is None:
            choices = [parameter for parameter in parameters if parameter not in supplied]
            problems.add(place, f"{definition.name}() takes no such argument{advice(typed, choices)}")
        elif name in supplied and name in parameters:
            problems.add(place, "is also an input or output, whose path the function gets under this name")
        else:
            try:
                annotation = parameters[name].annotation if name in parameters else None
                arguments.put(name, _convert(value, annotation), place)
            except ValueError as error:
                problems.add(place, str(error))
    if problems.count == before:
        for name in required:
            if name not in parameters:
                message = (
                    f"{definition.name}() takes {name} only by position, and stages pass arguments by name"
                )
                problems.add(locate(stage, ["function"]), message)
            elif name not in arguments and name not in supplied:
                message = f"{definition.name}() needs {name}; give it under `with`, `inputs` or `outputs`"
                problems.add(locate(stage, ["function"]), message)
    return arguments


def _kinds(annotation: ast.expr | None) -> set[str]:
    """The simple types that an annotation allows; `?` stands for any other."""
    match annotation:
        case ast.Constant(value=None):
            return {"none"}
        case ast.Constant(value=str(text)):
            return {part.strip().lower() for part in text.split("|")}
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return {name.lower()}
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _kinds(left) | _kinds(right)
        case ast.Subscript(value=outer, slice=inner):
            return _kinds(inner) | {"none"} if _kinds(outer) == {"optional"} else _kinds(outer)
    return {"?"}


def _convert(value: Any, annotation: ast.expr | None) -> Any:
    kinds = _kinds(annotation)
    plain = to_python(value)
    if plain is None or not kinds <= _KINDS.keys() or any(type(plain) in _KINDS[kind] for kind in kinds):
        return value
    if isinstance(value, Bare) and kinds & {"str", "path"}:
        return value.text
    if "int" in kinds and isinstance(plain, float) and plain.is_integer():
        return int(plain)
    if "bool" in kinds:
        return values.flag(value)
    assert annotation is not None
    raise ValueError(f"expected {ast.unparse(annotation)}, not {values.shown(value)}")
