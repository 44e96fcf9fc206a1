"""Cuts a stream of bytes into lines, and quickly finds the few lines that match any of many patterns."""

import re
from collections.abc import Iterable, Iterator

from pydantic_core import SchemaValidator, core_schema

COLOUR = r"(?:\x1b\[[0-9;]*m)*"

_BLOCK = 1 << 18  # stays in the processor's cache between passes
_KEPT = 2048  # bytes at each end of an overlong line
_SMALL = 256  # below this, testing each line is cheaper than halving
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\([A-Z])|[\x00-\x08\x0b-\x1f\x7f]")


class Blocks:
    """Regroups a stream into blocks of whole lines. A carriage return ends a line too.

    A block has one character per byte (Latin-1), so that positions do not depend on the chunking.
    """

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> Iterator[str]:
        for start in range(0, len(chunk), _BLOCK):
            piece = chunk[start : start + _BLOCK].replace(b"\r", b"\n")
            end = piece.rfind(b"\n") + 1
            data = self._partial + piece
            rest = piece[end:] if end else data
            self._partial = rest if len(rest) <= 2 * _KEPT else rest[:_KEPT] + b" " + rest[-_KEPT:]
            if end:
                yield str(memoryview(data)[: len(data) - len(rest)], "latin-1")

    @property
    def unfinished(self) -> str:
        """The last line as a block, if nothing has ended it yet."""
        return self._partial.decode("latin-1") + "\n" if self._partial else ""


def readable(line: str) -> str:
    """A line of a block as a person would see it, and of bounded length."""
    if len(line) > 2 * _KEPT:
        line = f"{line[:_KEPT]} {line[-_KEPT:]}"
    if not line.isascii():
        line = line.encode("latin-1").decode("utf-8", "replace").replace("\ufeff", "")
    return (line if line.isprintable() else _ESCAPE.sub("", line)).rstrip()


def with_zeros(text: str) -> str:
    """The text with every digit as 0, which makes the copies of a message equal."""
    return text.encode("utf-8", "replace").translate(_ZEROS).decode()


class Sieve:
    """Finds the lines of a block that match any of many patterns, in linear time.

    `re` tries alternatives one by one at every position. pydantic's engine (Rust's regex crate) runs them
    as one automaton, far faster, but only answers yes or no, so lines are located by halving the block.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        schema = core_schema.str_schema(pattern="|".join(patterns), regex_engine="rust-regex")
        self.matches = SchemaValidator(schema).isinstance_python

    def spans(self, block: str, *, backwards: bool = False) -> Iterator[tuple[int, int]]:
        """The start and end of each matching line, without its newline."""
        pending = [(0, len(block))]
        while pending:
            start, end = pending.pop()
            if not self.matches(block[start:end]):
                continue
            middle = _line_start_near_middle(block, start, end) if end - start > _SMALL else 0
            if middle:
                halves = [(start, middle), (middle, end)]
                pending += halves if backwards else halves[::-1]
                continue
            found = []
            for line in block[start : end - 1].split("\n"):
                if self.matches(line):
                    found.append((start, start + len(line)))
                start += len(line) + 1
            yield from reversed(found) if backwards else found

    def lines(self, block: str, *, backwards: bool = False) -> Iterator[str]:
        for start, end in self.spans(block, backwards=backwards):
            yield readable(block[start:end])


def _line_start_near_middle(block: str, start: int, end: int) -> int:
    """Zero if the span is a single line."""
    middle = (start + end) // 2
    return block.find("\n", middle, end - 1) + 1 or block.rfind("\n", start, middle) + 1
