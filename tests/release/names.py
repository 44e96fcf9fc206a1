"""Prints, as JSON, the arguments and members of each `MODULE:NAME` given. `MODULE:*` is its `__all__`."""

import dis
import importlib
import inspect
import json
import pkgutil
import sys
import typing


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("campaign")


def shown(value):
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def arguments(function):
    """Only what a caller can rely on, so that an argument may gain a default or a position."""
    found = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found["*" if each.kind is each.VAR_POSITIONAL else "**"] = {"optional": True}
            continue
        found[each.name] = facts = {}
        if each.kind is not each.KEYWORD_ONLY:
            facts["position"] = position
        if each.default is not each.empty:
            facts |= {"optional": True, "default": shown(each.default)}
    return found


def attributes(kind):
    """What a class of ours declares, or its constructor sets."""
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            names |= {op.argval for op in dis.get_instructions(constructor) if op.opname == "STORE_ATTR"}
    protocols = {"__call__", "__enter__", "__exit__", "__fspath__", "__getitem__", "__iter__"}
    return sorted(name for name in names if not name.startswith("_") or name in protocols)


def describe_function(function):
    facts = {"arguments": arguments(function)}
    try:
        result = typing.get_type_hints(function).get("return")
    except (NameError, TypeError):  # its annotations are for the type checker alone
        return facts
    if inspect.isclass(result) and is_ours(result):
        facts["result"] = {name: {} for name in attributes(result)}
    return facts


def describe_member(value):
    if inspect.isroutine(value) and is_ours(value):
        return describe_function(value)
    return {"value": value} if type(value) in (str, int) else {}


def describe(thing):
    if inspect.isfunction(thing):
        return describe_function(thing)
    if not inspect.isclass(thing):
        return {}
    facts = {
        "is a": {base.__name__: {} for base in thing.__mro__[1:-1] if not base.__name__.startswith("_")},
        "members": {name: describe_member(getattr(thing, name, None)) for name in attributes(thing)},
    }
    if is_ours(thing.__init__) or is_ours(thing.__new__) or hasattr(thing, "_fields"):
        facts["arguments"] = arguments(thing)
    return facts


def expand(reference):
    module, _, name = reference.partition(":")
    return (
        [f"{module}:{each}" for each in importlib.import_module(module).__all__]
        if name == "*"
        else [reference]
    )


def describe_all(references):
    return {each: describe(pkgutil.resolve_name(each)) for given in references for each in expand(given)}


if __name__ == "__main__":
    print(json.dumps(describe_all(sys.argv[1:])))
