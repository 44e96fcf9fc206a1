"""Reads YAML 1.2 into a tree, within limits, with errors that name the line."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign.spec.tree import MAX_DEPTH, Bare, Items, Keys, is_null

MAX_BYTES = 2 * 2**20
MAX_VALUES = 500_000  # with aliases expanded

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_RADIX = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_LOOKALIKE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\uff1a]")
_STRAY_TABS = re.compile(r"(^[ \t]++(?=[^#\n]))|\t+", re.MULTILINE)  # the group is indentation
_CURLY_QUOTES = ("\u201c\u201d", "\u2018\u2019")
_CORE_TAG = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|map|seq)")


def bare_scalar(text: str) -> str | Bare:
    """What unquoted `text` means. `12:00:00`, `no` and dates stay text; `3e-4` is a number."""
    if text.lower() in _WORDS:
        return Bare(text, _WORDS[text.lower()])
    if text[0] not in "+-.0123456789" or len(text) > 100:
        return text
    if _INTEGER.fullmatch(text):
        return Bare(text, int(text))
    if _RADIX.fullmatch(text):
        return Bare(text, int(text, 0))
    if _FLOAT.fullmatch(text):
        return Bare(text, float(text))
    return Bare(text, float(text.replace(".", ""))) if _NOT_FINITE.fullmatch(text) else text


def read_document(path: Path, expected: str) -> Keys:
    """Read a file that holds one mapping. `expected` tells the user what belongs in it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    tree = parse(read_text(path), lambda line, key: f"{path}:{line}: {key}" if key else f"{path}:{line}")
    if is_null(tree):
        raise BadInput(f"{path}:1: the file is empty; {expected}")
    if not isinstance(tree, Keys):
        raise BadInput(f"{path}:1: expected `key: value` lines; {expected}")
    return tree


def parse(text: str, place: Callable[[int, str], str]) -> Any:
    """The tree of `text`. `place` words a line number and a dotted key."""
    text = text.removesuffix("\x1a")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise BadInput(f"{place(line, '')}: remove the control character U+{ord(control[0]):04X}")
    try:
        return _Builder(_events(_without_stray_tabs(text)), place).document()
    except MarkedYAMLError as error:
        line, message = _explain(error, text.split("\n"))
        raise BadInput(f"{place(line, '')}: {message}") from None
    except BadInput:
        raise
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:  # a bad %YAML line or escape
        raise BadInput(f"{place(1, '')}: not valid YAML: {error}") from None


def _events(text: str) -> Iterator[Any]:
    yield from YAML(typ="safe", pure=True).parse(text)


def _without_stray_tabs(text: str) -> str:
    """Make spaces of tabs that neither indent nor belong to a value. YAML allows them; ruamel does not."""
    if "\t" not in text:
        return text
    spaced = _STRAY_TABS.sub(lambda run: run[1] or " " * len(run[0]), text)
    pieces, end, depth = [], 0, 0
    for event in _events(spaced):
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
        if depth > MAX_DEPTH:
            break
        if isinstance(event, events.ScalarEvent) and event.value:
            start = event.start_mark.index
            pieces += [spaced[end:start], text[start : event.end_mark.index]]
            end = event.end_mark.index
    return "".join([*pieces, spaced[end:]])


def _explain(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    problem, context = str(error.problem), str(error.context or "")
    index = min(error.problem_mark.line, len(lines) - 1)
    opened = error.context_mark.line if error.context_mark else index
    for suspect in (index, opened, max(index - 1, 0)):
        if odd := _LOOKALIKE.search(lines[suspect]):
            return suspect + 1, _retype(odd[0])
    if lines[index].startswith("```"):
        return index + 1, "remove the Markdown fence (```)"
    if "'\\t'" in problem or re.match(r" *\t", lines[index]):
        return index + 1, "a tab is not allowed here; indent with spaces, and quote a value that holds a tab"
    if "quoted scalar" in context:
        hint = "use single quotes around a backslash" if "escape" in problem else "close the quote"
        return opened + 1, f"{problem} in a quoted value; {hint}"
    if "flow" in context:
        return opened + 1, (
            f"{problem} on line {index + 1}; close the bracket, and quote values that hold commas or brackets"
        )
    if "simple key" in context:
        return opened + 1, "expected `key: value`, with a space after the colon"
    if "mapping values" in problem:
        return index + 1, (
            "unexpected colon; quote a value that holds `: `, or check the indentation "
            "and that the key above has a colon and a space"
        )
    return index + 1, f"{problem}; check the indentation, and quote the whole of a value or none of it"


def _retype(character: str) -> str:
    return f"YAML does not take the {unicodedata.name(character).lower()} (U+{ord(character):04X}); retype it"


class _Anchored(NamedTuple):
    """The value of a YAML anchor, with what each alias of it adds to the size and depth limits."""

    value: Any
    size: int
    height: int


class _Builder:
    """Builds from the parser's events, so that a limit stops the work as soon as it is passed."""

    def __init__(self, stream: Iterator[Any], place: Callable[[int, str], str]) -> None:
        self._stream = stream
        self._place = place
        self._anchors: dict[str, _Anchored] = {}
        self._size = 0
        self._deepest = 0

    def document(self) -> Any:
        tree = None
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                found = self._value(next(self._stream), "", 0)
                if is_null(tree):
                    tree = found
                elif not is_null(found):
                    raise self._refuse(event, "", "a second YAML document starts here; remove the ---")
        return tree

    def _refuse(self, event: Any, key: str, message: str) -> BadInput:
        return BadInput(
            f"{self._place(event.start_mark.line + 1, key if len(key) < 80 else key[:60] + '...')}: {message}"
        )

    def _grow(self, event: Any, key: str, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if self._size > MAX_VALUES:
            raise self._refuse(event, key, f"over the limit of {MAX_VALUES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise self._refuse(event, key, f"nested deeper than the limit of {MAX_DEPTH} levels")

    def _value(self, event: Any, key: str, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                message = (
                    f"the alias *{event.anchor} has no anchor that ends above it; quote it if it is text"
                )
                raise self._refuse(event, key, message)
            anchored = self._anchors[event.anchor]
            self._grow(event, key, anchored.size, depth + anchored.height)
            return anchored.value
        if event.tag and not _CORE_TAG.fullmatch(event.tag):
            raise self._refuse(event, key, f"the tag {event.tag} is not supported; quote it if it is text")
        size_before, deepest_before = self._size, self._deepest
        self._deepest = depth
        value: Any
        if isinstance(event, events.ScalarEvent):
            self._grow(event, key, 1 + len(event.value) // 100, depth)
            value = self._scalar(event, key)
        else:
            self._grow(event, key, 1, depth)
            build = self._mapping if isinstance(event, events.MappingStartEvent) else self._sequence
            value = build(event, key, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - size_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _scalar(self, event: Any, key: str) -> str | Bare:
        text: str = event.value
        if not text.isascii():
            if not event.style and (_LOOKALIKE.match(text) or text[0] + text[-1] in _CURLY_QUOTES):
                raise self._refuse(event, key, _retype(text[0]))
            try:  # JSON writes an emoji as two escapes
                text = text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                raise self._refuse(event, key, "an escape here is half of a surrogate pair") from None
        is_text = event.tag.endswith(":str") if event.tag else bool(event.style)
        return text if is_text else bare_scalar(text)

    def _sequence(self, start: Any, key: str, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self._stream), events.SequenceEndEvent):
            item_key = f"{key}[{len(items)}]"
            items.places.append(self._place(event.start_mark.line + 1, item_key))
            items.append(self._value(event, item_key, depth))
        return items

    def _mapping(self, start: Any, key: str, depth: int) -> Keys:
        keys = Keys(self._place(start.start_mark.line + 1, key))
        lines: dict[str, int] = {}
        inherited: list[Keys] = []
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            name = self._value(event, key, depth)
            name = name.text if isinstance(name, Bare) else name
            if not isinstance(name, str):
                raise self._refuse(event, key, "a key must be text; quote a value that starts with a bracket")
            inner = f"{key[:200]}.{name}" if key else name
            if name in lines and name != "<<":
                message = f"duplicate key, first given on line {lines[name]}; remove or rename one"
                raise self._refuse(event, inner, message)
            lines[name] = event.start_mark.line + 1
            value = self._value(next(self._stream), key if name == "<<" else inner, depth)
            if name == "<<":
                inherited += value if isinstance(value, Items) else [value]
                if not all(isinstance(parent, Keys) for parent in inherited):
                    raise self._refuse(event, inner, "only mappings can be merged")
                continue
            keys.put(name, value, self._place(lines[name], inner))
            if isinstance(value, Keys) and value.place.endswith(inner):
                value.place = keys.places[name]  # a mapping is known by its key's line
        for parent in inherited:
            for name in parent:
                if name not in keys:
                    keys.put(name, parent[name], parent.places[name])
        return keys
