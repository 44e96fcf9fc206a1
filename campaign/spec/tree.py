"""What a user wrote, as mappings and lists that remember where each part came from."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from campaign.base.errors import BadInput

MAX_DEPTH = 50


@dataclass(frozen=True, slots=True)
class Bare:
    """An unquoted YAML number, boolean or null. Its key decides whether the text or the value is meant."""

    text: str
    value: int | float | bool | None


class Keys(dict[str, Any]):
    """A mapping. A place reads like `file.yaml:12: stages.sft.nodes`."""

    def __init__(self, place: str = "") -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, str] = {}
        self.replaces = False  # what lies under it, where mappings usually merge

    def put(self, key: str, value: Any, place: str) -> None:
        self[key] = value
        self.places[key] = place

    def without(self, *unwanted: str) -> "Keys":
        rest = Keys(self.place)
        rest.update((key, value) for key, value in self.items() if key not in unwanted)
        rest.places.update((key, self.places[key]) for key in rest)
        return rest

    def section(self, key: str) -> "Keys":
        """The mapping under `key`, or an empty one."""
        value = self.get(key)
        return value if isinstance(value, Keys) else Keys(self.places.get(key, self.place))


class Items(list[Any]):
    """A list, with the place of each item."""

    def __init__(self, values: Iterable[Any] = (), places: Iterable[str] = ()) -> None:
        super().__init__(values)
        self.places = list(places)


def is_blank(value: Any) -> bool:
    """Whether nothing at all was written after the key."""
    return isinstance(value, Bare) and not value.text


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Bare) and value.value is None)


def merge(under: Keys, over: Keys) -> Keys:
    """Lay one mapping over another. Mappings merge, and anything else replaces."""
    merged = under.without()
    merged.place = under.place if under else over.place or under.place
    for key, value in over.items():
        below = merged.get(key)
        if isinstance(below, Keys) and isinstance(value, Keys) and not value.replaces:
            merged[key] = merge(below, value)
        else:
            merged.put(key, value, over.places[key])
    return merged


def locate(keys: Keys, path: Iterable[str | int]) -> str:
    """The place of the deepest part of `path` that was written, followed by the rest of the path."""
    node: Any = keys
    place = keys.place
    for part in path:
        if isinstance(node, Keys) and part in node:
            node, place = node[str(part)], node.places[str(part)]
        elif isinstance(node, Items) and isinstance(part, int) and part < len(node):
            node, place = node[part], node.places[part]
        elif isinstance(node, Keys):
            return f"{place}: {part}"
    return place


def from_python(value: Any, place: str, depth: int = 0) -> Any:
    """The tree of a Python value. Its places have no lines."""
    if depth > MAX_DEPTH:
        raise BadInput(f"{place[:80]}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, Keys | Items):
        return value
    if isinstance(value, Mapping):
        keys = Keys(place)
        for key, item in value.items():
            keys.put(str(key), from_python(item, f"{place}.{key}", depth + 1), f"{place}.{key}")
        return keys
    if isinstance(value, list | tuple):
        places = [f"{place}[{index}]" for index in range(len(value))]
        return Items((from_python(*pair, depth + 1) for pair in zip(value, places, strict=True)), places)
    return value


def to_python(value: Any, *, as_text: bool = False) -> Any:
    """Plain dicts, lists and scalars. With `as_text`, numbers and booleans are the text that was typed."""
    if isinstance(value, Bare):
        return value.text if as_text and value.value is not None else value.value
    if isinstance(value, dict):
        return {key: to_python(item, as_text=as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [to_python(item, as_text=as_text) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
