"""Writes text from the code as Markdown."""

import re
from collections.abc import Iterable, Sequence


def code(text: object) -> str:
    return f"`{text}`"


def prose(text: str) -> str:
    """Outside backticks, `<` and `*` would be read as markup."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"\*", r"\\*", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)


def _cell(text: str) -> str:
    """Renderers disagree about `|` between backticks, so a union is written with `or`."""
    return prose(" ".join(text.split())).replace(" | ", " or ").replace("|", "&#124;")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns with nothing in them are left out, and a table without rows is empty."""
    rows = list(rows)
    used = [place for place in range(len(headings)) if any(row[place] for row in rows)]
    lines = ["| " + " | ".join(_cell(row[place]) for place in used) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(used) + "|", *lines[1:]]) if rows else ""
