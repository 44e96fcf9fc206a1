"""Reads the files and commands out of a page of the manual, so that tests run what the reader sees."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Command(NamedTuple):
    line: str
    shown: list[str]  # the output that the page prints below it


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def write_files(text, folder):
    """Writes each block whose first line is a comment with a file's name, and returns the names."""
    named = [re.match(r"# ([\w-]+\.\w+)\n", block) for block in blocks(text, "(?:yaml|python)")]
    for match in filter(None, named):
        (folder / match[1]).write_text(match.string)
    return [match[1] for match in named if match]


def commands(text):
    """Those of the `console` blocks, which start with `$ `."""
    typed = (part for block in blocks(text, "console") for part in re.split(r"^\$ ", block, flags=re.M)[1:])
    return [Command(line, shown) for line, *shown in map(str.splitlines, typed)]


def _words(text, exact):
    """Without line breaks, and unless `exact`, without what differs from run to run: numbers and ids."""
    if not exact:
        text = re.sub(r"\b[0-9a-f]{8,}\b|(\d[\d.]*([hms]\b|[hm](?=\d))?)+", "0", text)
    return " ".join(text.split())


def run(project, command, exact=False):
    """Checks that the command prints each line that the page shows. `...` stands for any text."""
    program, *arguments = shlex.split(command.line)
    assert program == "campaign"
    output = project.cli(*arguments).stdout
    print(f"$ {command.line}\n{output}")  # `pytest -s` gives the text to update the page with
    printed = _words(output, exact)
    for line in command.shown:
        for part in line.split("..."):
            assert _words(part, exact) in printed, f"`{command.line}` does not print: {part}"
