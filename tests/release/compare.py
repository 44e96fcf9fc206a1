"""Holding today's answers to the release's: keys may be added, and nothing else may change."""

import math

# These stand where the release's value differs from one run to the next, or is a sentence for people.
NUMBER, TEXT, ANYTHING = "<number>", "<text>", "<anything>"


def differences(released, today, where=""):
    """One line for each value of the release's that today's lacks."""
    if isinstance(released, dict) and isinstance(today, dict):
        lines = [f"{where}/{key} is gone" for key in released if key not in today]
        for key in released.keys() & today.keys():
            lines += differences(released[key], today[key], f"{where}/{key}")
        return sorted(lines)
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        pairs = enumerate(zip(released, today, strict=True))
        return [line for index, pair in pairs for line in differences(*pair, f"{where}/{index}")]
    return [] if _fits(released, today) else [f"{where} was {released!r}, and is {today!r}"]


def _is_number(value):
    return type(value) in (int, float)


def _fits(released, today):
    if released == ANYTHING:
        return True
    if released == TEXT:
        return isinstance(today, str) and today != ""
    if _is_number(today):
        return released == NUMBER or (_is_number(released) and math.isclose(released, today, rel_tol=1e-9))
    return type(released) is type(today) and released == today


def steady(first, second, is_fixed=lambda text: " " not in text):
    """What two answers of the release have in common. Text that is not `is_fixed` may be reworded."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: steady(first[key], second[key], is_fixed) for key in first if key in second}
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [steady(*pair, is_fixed) for pair in zip(first, second, strict=True)]
    if isinstance(first, str) and isinstance(second, str):
        return first if first == second and is_fixed(first) else TEXT
    if first == second:
        return first
    return NUMBER if _is_number(first) and _is_number(second) else ANYTHING


def fields(value, where=""):
    """The place and JSON type of everything in `value`, such as `/stages/train/jobs[]/id: str`."""
    if isinstance(value, dict):
        inner = (fields(item, f"{where}/{key}") for key, item in value.items())
    elif isinstance(value, list):
        inner = (fields(item, f"{where}[]") for item in value)
    else:
        inner = ()
    own = {where} if value is None else {where, f"{where}: {_type_name(value)}"}
    return own.union(*inner) if where else set().union(*inner)


def _type_name(value):
    return "number" if _is_number(value) else type(value).__name__


def newly_required(released, today, where=""):
    """Arguments that were added to a function of the release's, and have no default."""
    lines = []
    for key, old in released.items():
        if isinstance(old, dict) and isinstance(new := today.get(key), dict):
            if key == "arguments":
                added = (name for name in new if name not in old and "optional" not in new[name])
                lines += [f"{where} now needs the argument {name}" for name in added]
            lines += newly_required(old, new, f"{where}/{key}")
    return lines
