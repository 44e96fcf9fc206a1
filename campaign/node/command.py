"""Recognises a command that is one plain call of Python, and works out what bash would make of it."""

from __future__ import annotations

import os
import re

from campaign.node.storage import may_pass

TYPE_CHECKING = False  # shims start often, and `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_WORD = r"""(?:[^\s'"\\;&|<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_GAP = r"(?:[ \t]|\\\n)"
_ASSIGNMENT = r"[A-Za-z_]\w*\+?="
_INTERPRETER = r"python[\d.]*t?"
_DUMP = """campaign_dump() { printf '%s\\0' '' campaign-dump "$#" "$@"; exec /usr/bin/env -0; }\n"""


class NotWarm(Exception):
    """Says why a rank cannot be forked, in words that follow "because". `lasting`: nor can the next."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


def _is_shell(argv: Sequence[str]) -> bool:
    return len(argv) == 3 and argv[0] == "bash" and argv[1] == "-c"


def _split(text: str) -> tuple[str, str, str]:
    """A simple command's assignments, its first word, and the rest."""
    text = text.strip()
    word, gap = re.compile(_WORD, re.DOTALL), re.compile(f"{_GAP}*")
    words, place = [], 0
    while place < len(text) and text[place] != "#":
        if not (found := word.match(text, place)):
            raise NotWarm("the command is more than one plain call of Python")
        words.append(found)
        place = gap.match(text, found.end()).end()  # type: ignore[union-attr]
    if "$(" in text or "`" in text or "\n" in text[place:]:
        raise NotWarm("the command is more than one plain call of Python")
    named = [found for found in words if not re.match(_ASSIGNMENT, found[0])]
    if not named:
        raise NotWarm("the command does not call Python")
    first = named[1] if named[0][0] == "exec" and len(named) > 1 else named[0]
    return text[: named[0].start()], first[0], text[first.end() :]


def is_one_call(text: str) -> bool:
    """Whether bash would run one program for this text, with no pipe, redirection or substitution."""
    try:
        _split(text)
    except NotWarm:
        return False
    return True


def with_interpreter(argv: Sequence[str], python: str) -> list[str]:
    """The same plain call, of another Python."""
    if not _is_shell(argv):
        return [python, *argv[1:]]
    assignments, _, rest = _split(argv[2])
    return ["bash", "-c", "{}'{}'{}".format(assignments, python.replace("'", "'\\''"), rest)]


def check_shape(argv: Sequence[str]) -> None:
    """Raises NotWarm if no value of any variable could make this a plain call of Python."""
    if not _is_shell(argv):
        PythonCall(argv, {})
    elif "$" not in (first := _split(argv[2])[1]):
        _check_interpreter(first.strip("'\""))


def _check_interpreter(word: str) -> None:
    if not re.fullmatch(_INTERPRETER, os.path.basename(word)):
        raise NotWarm(f"the command calls {word}, and not Python")


class PythonCall:
    """`python [OPTIONS] SCRIPT ARGUMENTS` or `python [OPTIONS] -m MODULE ARGUMENTS`, with its variables."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        _check_interpreter(argv[0])
        self.argv, self.env = list(argv), dict(env)
        self.options: list[str] = []
        rest = self.argv[1:]
        while rest and rest[0].startswith("-"):
            found = re.fullmatch(r"(-[bBEIOPqsSu]*)(?:([mWX])(.*))?", word := rest.pop(0), re.DOTALL)
            if not found or word == "-" or (found[2] and not found[3] and not rest):
                raise NotWarm(f"Python is called with {word}, and not with a script or a module")
            value = found[3] or (rest.pop(0) if found[2] else "")
            if found[1] != "-":
                self.options.append(found[1])
            if found[2] == "m":
                self.is_module, self.target, self.arguments = True, value, rest
                return
            if found[2]:
                self.options += [f"-{found[2]}", value]
        if not rest:
            raise NotWarm("Python is called with no script or module")
        self.is_module, self.target, self.arguments = False, rest[0], rest[1:]

    @classmethod
    def of(cls, argv: Sequence[str], env: Mapping[str, str], cwd: str) -> PythonCall:
        """Bash itself expands a string, so quoting, globs and variables mean what they always do."""
        if not _is_shell(argv):
            return cls(argv, env)
        import subprocess

        assignments, first, rest = _split(argv[2])
        try:
            dump = subprocess.run(
                ["bash", "-c", f"{_DUMP}{assignments}campaign_dump {first}{rest}"],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise NotWarm(f"bash cannot be run ({error.strerror})", lasting=not may_pass(error)) from None
        count, *fields = os.fsdecode(dump.stdout).partition("\0campaign-dump\0")[2].split("\0")
        if dump.returncode or not count.isdecimal() or count == "0":
            raise NotWarm("bash cannot expand the command")
        pairs = (entry.partition("=") for entry in fields[int(count) : -1])
        call = cls(fields[: int(count)], {name: value for name, _, value in pairs})
        call.env["_"] = call.executable(cwd)
        return call

    def executable(self, cwd: str) -> str:
        """Links are not followed, since a virtual environment's Python is one."""
        name = self.argv[0]
        for folder in [""] if os.sep in name else os.get_exec_path(self.env):
            path = os.path.join(cwd, folder, name)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        raise NotWarm(f"{name} is not found")
