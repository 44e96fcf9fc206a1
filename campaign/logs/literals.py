"""Finds the plain text that a regular expression cannot match without, so most lines need not be tried."""

import re

_TOKEN = re.compile(
    r"""\\(?:x\w\w|u\w{4}|U\w{8}|N\{[^}]*\}|\d+|.)  # an escape
      | \[\^?\]?(?:\\.|[^\]\\])*\]                  # a class
      | \{\d*,?\d*\}                                # a count
      | .""",
    re.VERBOSE | re.DOTALL,
)
_UNSUPPORTED = re.compile(r"\(\?#|^\(\?(?!i\))[a-zA-Z]+\)")  # comments, and flags other than a leading (?i)


def required_literals(pattern: str) -> tuple[str, ...]:
    """The longest run of plain ASCII in each top-level alternative; empty if one of them has none."""
    if _UNSUPPORTED.search(pattern):
        return ()
    alternatives = [[""]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        runs = alternatives[-1]
        if token in ("(", ")"):
            depth += 1 if token == "(" else -1
            runs.append("")
        elif depth:
            continue
        elif token == "|":
            alternatives.append([""])
        elif token in ("?", "*") or token[0] == "{":  # the character before it is optional
            runs[-1:] = [runs[-1][:-1], ""]
        elif _is_plain(token):
            runs[-1] += token[-1]
        else:
            runs.append("")
    literals = tuple(max(runs, key=len) for runs in alternatives)
    return literals if all(literals) else ()


def _is_plain(token: str) -> bool:
    if not (token.isascii() and token.isprintable()):
        return False
    if len(token) == 1:
        return token not in ".^$+"
    return len(token) == 2 and token[0] == "\\" and not token[1].isalnum()
