"""The kinds of value that keys take: how each is read, and how it appears in the JSON Schema."""

import math
import os
import re
import signal
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from campaign.artifacts.types import TYPES, Artifact
from campaign.base.durations import parse_duration
from campaign.spec.problems import listing, nearest, spelled
from campaign.spec.tree import Bare, is_blank, is_null
from campaign_providers.registry import Registry

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}"
_LARGEST = 10**12
_OFF = ("off", "false", "no", "none", "never", "disabled")
_ON = ("on", "true", "yes")
_SCALAR = {"type": ["string", "number", "boolean"]}


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, Bare):
        return value.text or "nothing"
    return f"{value!r:.60}"


def text(value: Any) -> str:
    """A scalar, as it was typed."""
    if isinstance(value, Bare):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"expected text, not {shown(value)}; quote text that holds brackets or `: `")
    typed = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if re.search("[\0\ud800-\udfff]", typed):
        raise ValueError("holds a NUL, or bytes that are not UTF-8")
    return str(typed)


def line(value: Any) -> str:
    typed = text(value).strip()
    if not typed:
        raise ValueError("has no value")
    if re.search(r"[\n\r]", typed):
        raise ValueError("must fit on one line")
    return typed


def word(value: Any) -> str:
    """A scalar in lower case, to compare with keywords; empty for anything else."""
    return text(value).strip().lower() if isinstance(value, Bare | str | int | float) else ""


def safe_name(typed: str) -> str:
    """The nearest name that `name` accepts, or nothing."""
    unaccented = unicodedata.normalize("NFKD", typed).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "-", unaccented).strip("-")[:100]


def name(value: Any) -> str:
    typed = text(value)
    if not re.fullmatch(NAME_PATTERN, typed):
        safe = safe_name(typed)
        raise ValueError(
            f"{typed!r:.60} is not a safe name: use up to 100 letters, digits, _ and -, with no - in front"
            + (f", such as {safe}" if safe else "")
        )
    return typed


def whole(value: Any, least: int = 0) -> int:
    typed = word(value)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", typed):
        raise ValueError(f"expected a whole number; write {typed} as {typed.replace(',', '')}")
    try:
        number = float(typed)
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise ValueError(f"expected a whole number, not {shown(value)}")
    if not least <= number <= _LARGEST:
        raise ValueError(f"must be at least {least}, not {typed}" if number < least else "is too large")
    return int(number)


def positive(value: Any) -> int:
    return whole(value, 1)


def factor(value: Any) -> float:
    try:
        number = float(word(value))
    except ValueError:
        number = math.nan
    if not 0 < number <= _LARGEST:
        raise ValueError(f"expected a number above zero, not {shown(value)}")
    return number


def _share(value: Any) -> float:
    typed = word(value)
    try:
        return factor(typed.removesuffix("%")) / (100 if typed.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"expected a share above zero, such as 10% or 0.1, not {shown(value)}") from None


def flag(value: Any) -> bool:
    if word(value) not in (*_ON, *_OFF):
        raise ValueError(f"expected true or false, not {shown(value)}")
    return word(value) in _ON


def duration(value: Any) -> float:
    if isinstance(value, dict | list):
        raise ValueError(f"expected a duration such as 90m or 12:00:00, not {shown(value)}")
    return parse_duration(value.text if isinstance(value, Bare) else value)


def span(value: Any) -> float:
    seconds = duration(value)
    if seconds == 0:
        raise ValueError("must be longer than zero")
    return seconds


def is_on(value: Any) -> bool:
    return word(value) in _ON


def is_off(value: Any) -> bool:
    return word(value) in _OFF


def _limit(value: Any) -> float | None:
    if word(value) == "auto":
        return None
    return 0.0 if is_off(value) else duration(value)


def _interval(value: Any) -> float | str:
    if word(value).endswith(("step", "steps")):
        raise ValueError("is a time, such as 20m, or auto; a count of steps is the trainer's own setting")
    return "auto" if word(value) == "auto" else span(value)


def _spares(value: Any) -> int | Fraction:
    """A count, or a share of the nodes."""
    if percent := re.fullmatch(r"(\d{1,4}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:%|percent)", word(value)):
        return Fraction(percent[1]) / 100
    try:
        return 0 if is_off(value) else whole(value)
    except ValueError:
        raise ValueError(f"expected a count or a percentage, such as 2 or 5%, not {shown(value)}") from None


def _signal(value: Any) -> str | None:
    if is_off(value):
        return None
    typed = line(value).upper()
    names = {str(int(known)): known.name for known in signal.Signals}
    found = names.get(typed) or "SIG" + typed.removeprefix("SIG").lstrip("_-")
    if found in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"a trainer cannot catch {found} to save; use SIGUSR1 or SIGTERM")
    if found not in signal.Signals.__members__:
        raise ValueError(f"{typed} is not a signal; use one such as SIGUSR1, SIGUSR2, SIGTERM or SIGINT")
    return found


def _command(value: Any) -> str | tuple[str, ...]:
    command = tuple(map(text, value)) if isinstance(value, list) else text(value)
    if not command or not (command if isinstance(command, str) else command[0]).strip():
        raise ValueError("is empty")
    return command


def _pattern(value: Any) -> str:
    try:
        if re.search(text(value), ""):
            raise ValueError("matches every line")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text(value)


def one_of(choices: Iterable[str], synonyms: Mapping[str, str] = {}) -> Callable[[Any], str]:
    names = tuple(choices)

    def read(value: Any) -> str:
        typed = line(value)
        if found := spelled(typed, (*names, *synonyms)):
            return synonyms.get(found, found)
        close = nearest(typed, names)
        raise ValueError(
            f"{typed!r:.60} is not one of {listing(names)}" + (f"; did you mean {close}?" if close else "")
        )

    return read


def _artifact_type(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, Artifact) and value is not Artifact:
        return value.type
    synonyms = {"hf": "hf-checkpoint", "dcp": "dcp-checkpoint", "dir": "directory", "folder": "directory"}
    return one_of(TYPES, synonyms)(value)


def reading(read: Callable[[Any], Any], schema: dict[str, Any]) -> Any:
    """The annotation of a key that `read` converts."""

    def read_written(value: Any) -> Any:
        if is_blank(value):
            raise ValueError("has no value; give one, or write null for the default")
        return read(value)

    return _ValidatorWithSchema(read_written, schema)


class _ValidatorWithSchema(PlainValidator):
    """Converts a value with `read`, and appears in the JSON Schema as `schema`."""

    def __init__(self, read: Callable[[Any], Any], schema: dict[str, Any]) -> None:
        super().__init__(read)
        object.__setattr__(self, "schema", schema)

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return dict(vars(self)["schema"])


def choice(*names: str, synonyms: Mapping[str, str] = {}) -> Any:
    return reading(one_of(names, synonyms), {"enum": list(names)})


def plugin_name(registry: Registry[Any], synonyms: Mapping[str, str] = {}) -> Any:
    """The annotation of a key that names an installed plugin, which has to load."""

    def read(value: Any) -> str:
        names = registry.names()
        unclaimed = {synonym: name for synonym, name in synonyms.items() if synonym not in names}
        try:
            found = one_of(names, unclaimed)(value)
        except ValueError as error:
            raise ValueError(f"{error} (any other {registry.noun} needs its plugin installed)") from None
        registry.choose(found)
        return found

    return reading(read, {"type": "string"})  # `json_schema` lists the names


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if is_blank(item) or not is_null(item)}


_TIME = {"type": ["string", "number"], "examples": ["90m", "12:00:00"]}

Text = Annotated[str, PlainValidator(text), WithJsonSchema(_SCALAR)]
Line = Annotated[str, reading(line, {"type": ["string", "number"]})]
Name = Annotated[str, reading(name, {"type": ["string", "integer"], "pattern": f"^{NAME_PATTERN}$"})]
Whole = Annotated[int, reading(whole, {"type": "integer", "minimum": 0})]
Positive = Annotated[int, reading(positive, {"type": "integer", "minimum": 1})]
Factor = Annotated[float, reading(factor, {"type": "number", "exclusiveMinimum": 0})]
Share = Annotated[float, reading(_share, {"type": ["number", "string"], "examples": ["10%", 0.1]})]
Flag = Annotated[bool, reading(flag, {"type": "boolean"})]
Duration = Annotated[float, reading(duration, _TIME)]
Span = Annotated[float, reading(span, _TIME)]
Limit = Annotated[float | None, reading(_limit, {**_SCALAR, "examples": ["10m", "off", "auto"]})]
Interval = Annotated[float | str, reading(_interval, {**_TIME, "examples": ["20m", "auto"]})]
Spares = Annotated[Any, reading(_spares, {"type": ["integer", "string"], "examples": [2, "2%"]})]
Signal = Annotated[str | None, reading(_signal, {"type": ["string", "integer"], "examples": ["SIGUSR1"]})]
Command = Annotated[Any, reading(_command, {"type": ["string", "array"], "items": _SCALAR})]
Pattern = Annotated[str, reading(_pattern, {"type": "string"})]
ArtifactType = Annotated[str, reading(_artifact_type, {"enum": list(TYPES)})]
# On a mapping of the user's own names, where null takes out an inherited entry.
DropNulls = BeforeValidator(_without_nulls)
Environment = Annotated[dict[str, Text], DropNulls]
