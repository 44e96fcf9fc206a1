"""Lengths of time as people and schedulers write them."""

import math
import re
from datetime import timedelta

from campaign.base.errors import BadInput

_MINUTE, _HOUR, _DAY, _YEAR = 60, 3600, 86400, 365 * 86400
_LONGEST = 1e6 * _YEAR
_UNITS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (_MINUTE, "m min mins minute minutes"),
        (_HOUR, "h hr hrs hour hours"),
        (_DAY, "d day days"),
        (7 * _DAY, "w wk wks week weeks"),
        (_YEAR, "y yr yrs year years"),
    )
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)\.?(?:,? and |, | )?")
_CLOCK = re.compile(r"(?:(\d+)(?:[-:]| ?d | days?,? ))?(\d+):(\d\d?):(\d\d?(?:\.\d+)?)")
_SLURM_DAYS = re.compile(r"(\d+)-(\d\d?):(\d\d?)()")
_ISO = re.compile(r"p(\d+[wd])?(?:t((?:[\d.]+[hms])+))?")
_FORMS = "write it like 90s, 45m, 1h30m, 6 hours, 12:00:00 or 1-00:00:00"


def parse_duration(value: object) -> float:
    """The seconds in `value`. A bare number is seconds, and a year is 365 days."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        seconds = _parse(" ".join(str(value).lower().split()), str(value))
    else:
        raise BadInput(f"{value!r} is not a duration; {_FORMS}")
    if seconds < 0:
        raise BadInput(f"the duration {value} is negative")
    if seconds > _LONGEST:
        raise BadInput(f"the duration {value} is too long")
    return seconds


def _parse(text: str, typed: str) -> float:
    if len(text) > 100:
        raise BadInput(f"{typed[:20]!r}... is not a duration; {_FORMS}")
    if text.startswith("-") and text[1:2].isdecimal():
        return -_parse(text[1:], typed)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if pair := re.fullmatch(r"(\d+):(\d\d?)", text):
        raise BadInput(
            f"{text} is ambiguous: write {text}:00 for hours and minutes, "
            f"or 00:{pair[1]:0>2}:{pair[2]} for minutes and seconds"
        )
    if clock := _CLOCK.fullmatch(text) or _SLURM_DAYS.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        # Both schedulers take 00:90:00, but after a larger unit such a count is a slip.
        if (minutes >= 60 and (days or hours)) or (seconds >= 60 and (days or hours or minutes)):
            raise BadInput(f"{text} is not a duration: minutes and seconds go up to 59")
        return days * _DAY + hours * _HOUR + minutes * _MINUTE + seconds
    if iso := _ISO.fullmatch(text):
        text = "".join(iso.groups(""))
    terms: dict[float, float] = {}
    position = 0
    while (term := _TERM.match(text, position)) and term[2] in _UNITS and _UNITS[term[2]] not in terms:
        terms[_UNITS[term[2]]] = float(term[1])
        position = term.end()
    if not terms or position < len(text):
        raise BadInput(f"{typed!r} is not a duration; {_FORMS}")
    return float(sum(unit * count for unit, count in terms.items()))


def format_duration(seconds: float) -> str:
    """Such as `5.4s`, `1h30m` or `2d12h`: to the second from a minute up, and `parse_duration` reads it."""
    if not math.isfinite(seconds):
        return "forever" if seconds > 0 else "unknown"
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if seconds < 59.95:
        return f"{round(seconds, 3):.3g}s"
    left = round(seconds)
    text = ""
    for size, unit in ((_YEAR, "y"), (_DAY, "d"), (_HOUR, "h"), (_MINUTE, "m"), (1, "s")):
        if unit == "d" and seconds < 2 * _DAY:  # queues speak of 24h and 36h
            continue
        count, left = divmod(left, size)
        text += f"{count}{unit}" if count else ""
    return text
