"""The named numbers on a trainer's step lines, its validation lines, and the indented lines under a step."""

import re
from collections.abc import Callable

from campaign.logs.lines import readable
from campaign.logs.own_words import own_words
from campaign.logs.steps import Reading

MetricListener = Callable[[int | None, dict[str, float]], None]

_CUT_AT = 2048  # `readable` leaves out the middle of a line of twice this length
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d,])|(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|(?i:nan|inf)\b)"
_UNIT = r"(?:%|[KMGT]i?B|m?s\b)?"
_WORD = r"[A-Za-z_][\w/.@-]{0,120}+(?:\([\w/%]{1,20}\))?"
# A name has a few words, and perhaps a unit in brackets, as in `elapsed time per iteration (ms)`.
_PAIR = re.compile(
    rf"""(?<![\w/.@-])(?:["'](?P<quoted>[^"'\n]{{1,200}}+)["']\ ?:\ ?["']?
       | (?P<plain>{_WORD}(?:\ {_WORD}){{0,4}}(?:\ \([\w/% ]{{1,20}}\))?)(?:\ ?[:=]\ *+\[?|(?P<bare>\ ++)))
       (?:tensor\(|np\.float\d+\()?(?P<value>{_NUMBER}){_UNIT}(?![\w/:]|[.-]\w)""",
    re.VERBOSE,
)
# As llm.c ends its lines: `| 38.1% bf16 MFU | 120000 tok/s`.
_VALUE_FIRST = re.compile(r"\| (\d[\d.]*+)(?:% \w+)? (MFU|tok(?:ens)?/s(?:ec)?)\b")
_INDENTED = re.compile(
    rf"(?:(?:\[\w+\]:|\d+:)?[ \t]{{2,}}[^\s=:][^\n=:]{{0,200}}[=:] ?{_NUMBER}%?[ \t\r]*\n)+"
)
_TEXT_VALUE = re.compile(rf""":\ ?(["'])(?!{_NUMBER}\1)[^"']{{0,2000}}+\1""")
_PROSE = re.compile(r"(?i)(?:^| )(?:in|on|at|of|to|for|from|with|by|after|is|and|took)(?: |$)| .* ")
_PREFIX = re.compile(r"(?:\s*+\[[^\]=]*+\]:?)*+")
_BAR = re.compile(r"^.*?\d+%\|[^|]*\|[^\[]*\[")
_STEP = re.compile(r"(?i)(?:.*[ /_])?(?:step|iter(?:ation)?|batch|update)s?")
_COUNTER = re.compile(
    r"(?i)(?:(?:train(?:ing|er)?|global|optim(?:izer)?|current|local|num)[ _/])*"
    r"(?:steps?|iter(?:ation)?|batch|updates?|rank|pid|v_num|s|trl|norm|gnorm)|.* at (?:step|iteration)"
)
_CURVE = re.compile(r"(?i)(?:train(?:ing)?[ _/]|lm )?(?:loss|grad(?:ient)?[ _-]?norm)")
_VALIDATION = re.compile(r"(?i)(?<![a-z/])(?:e?val|valid(?:at(?:e|ion|ing))?|evaluat\w+)(?![a-z])")
_RESULT = re.compile(r"(?i)loss|(?<![a-z])(?:acc|accuracy|ppl|perplexity|reward)$")
_NOT_A_RESULT = re.compile(
    r"(?i)\b(?:sav(?:e|ed|ing)|load\w*|resum\w+|config\w*|namespace|\w*arguments|args)\b"
)


class MetricReader:
    """Tells its listener of each line's metrics, with the last step that a line has named."""

    def __init__(self, listener: MetricListener) -> None:
        self._listener = listener
        self._step: int | None = None
        self._epoch: int | None = None
        self._told: dict[str, float] = {}  # at that step, since every rank may print it and a bar is redrawn
        self._indented_follow = False

    def take_step_line(self, line: str, reading: Reading, epoch: int | None) -> None:
        """A log may count its steps anew in each `epoch`."""
        pairs = _pairs(line)
        if reading.step is None or epoch != self._epoch:
            self._epoch = epoch
            self._told.clear()
        self._tell(reading.step, {name: value for name, value in pairs.items() if not _CURVE.fullmatch(name)})

    def take_other_line(self, line: str) -> None:
        """A line that is not of training may be that of a validation."""
        if "%|" in line or not _VALIDATION.search(line) or _NOT_A_RESULT.search(line):
            return
        pairs = _pairs(line, with_counters=True)
        step = next((value for name, value in pairs.items() if _is_step(name)), None)
        pairs = {name: value for name, value in pairs.items() if not _is_step(name)}
        if not any(_VALIDATION.search(name) for name in pairs):
            pairs = {f"validation {name}": value for name, value in pairs.items()}
        if any(map(_RESULT.search, pairs)):
            # A validation may count its own batches, which are no steps of training.
            is_training_step = step is not None and (self._step or 0) <= step < 2**53
            self._tell(int(step or 0) if is_training_step else None, pairs)

    def take_indented(self, block: str, start: int, below_step: bool) -> None:
        """Read the lines from `start` on. At the start of a block, they may go on from the one before."""
        if below_step or self._indented_follow:
            found = _INDENTED.match(block, start)
            self._indented_follow = (found.end() if found else start) >= len(block)
            if found:
                lines = (readable(line) for line in found[0].splitlines())
                self._tell(self._step, {n: v for line in lines for n, v in _pairs(line).items()})

    def _tell(self, step: int | None, values: dict[str, float]) -> None:
        if step is not None and step != self._step:
            self._step, self._told = step, {}
        if self._step is not None:
            values = {name: value for name, value in values.items() if self._is_new(name, value)}
            self._told.update(values if len(self._told) < 10_000 else {})
        if values:
            self._listener(self._step, values)

    def _is_new(self, name: str, value: float) -> bool:
        """A validation may come again with no step between, and a bar shows the one before until it ends."""
        if name not in self._told:
            return True
        return repr(value) != repr(self._told[name]) and bool(_VALIDATION.search(name))


def _is_step(name: str) -> bool:
    return bool(
        _STEP.fullmatch(name) and (_COUNTER.fullmatch(name) or _VALIDATION.match(name)) and "per" not in name
    )


def _pairs(line: str, with_counters: bool = False) -> dict[str, float]:
    if len(line) > 2 * _CUT_AT:
        line = f"{line[:_CUT_AT].rpartition(' ')[0]} | {line[_CUT_AT + 1 :].partition(' ')[2]}"
    line = _TEXT_VALUE.sub(": -", own_words(line))
    line = _BAR.sub("", line) if "%|" in line else line
    prefix = _PREFIX.match(line)
    pairs = {}
    for match in _PAIR.finditer(line, prefix.end() if prefix else 0):
        name = match["quoted"] or match["plain"]
        is_prose = match["bare"] and _PROSE.search(name)
        if (with_counters and _is_step(name)) or not (is_prose or _is_counter(name)):
            pairs[name] = float(match["value"].replace(",", ""))
    for value, name in _VALUE_FIRST.findall(line):
        if value.count(".") < 2:
            pairs[name] = float(value)
    return pairs


def _is_counter(name: str) -> bool:
    return bool(_COUNTER.fullmatch(name)) or name.lower().endswith((" step", " iter"))
