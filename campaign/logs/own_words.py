"""Tells text that a trainer quotes, such as a generated sample, from its own report of a step.

This is stricter than `quotes.py`, which judges error messages: a step line that is missed looks like a hang.
"""

import functools
import re

from campaign.logs.lines import with_zeros

_KINDS = r"sample|completion|prompt|response|generat(?:ion|ed)|answer|question|assistant|user|prediction|Q|A"
_DETAIL = r"(?:[ _](?:text|completion|output|sample|response|#?\d{1,9}|(?:at|for|from) step \d{1,12})){0,2}"
_LABEL = rf"(?<![\w/.-])(?i:(?:{_KINDS}){_DETAIL})"
# A number after the label makes it a metric, and a quoted value ends with its quotation mark.
_INTRODUCTION = re.compile(rf"{_LABEL}\]?(?::|[ ]?[-=]>|>)(?![ ]*+(?:[-+.]?\d|nan|inf|['\"]))")
_HEADING = re.compile(rf"(?m){_LABEL}s?(?::|\W*$)(?![ ]*+[-+.]?\d)|```")
# The group `open` matches where no mark closes the string.
_STRING = re.compile(
    r"""(?<!\w)(?P<mark>["'`])(?:\\.?|(?!(?P=mark)).|(?<=\w)'(?=\w))*+(?:(?P=mark)|(?P<open>$))"""
)
_MESSAGE_KEY = re.compile(r"""(?i)(?:message|msg|log|event|line|payload)["']? ?[:=] ?$""")
_READING = re.compile(r"(?i)(?:loss|step|iter\w{0,5}|norm)\W{1,4}(?:\d|nan|inf)")
_SPEECH = re.compile(r"(?<!\S)(?:I|[Mm]y|[Yy]our?|[Ww]hy|[Hh]ow) (?!step|iter|loss)[a-z]+ [a-z]+")


def own_words(line: str) -> str:
    """The line without what it quotes."""
    return _without_quotes(line) if _quotes_anything(with_zeros(line)) else line


@functools.lru_cache(maxsize=256)
def _quotes_anything(line: str) -> bool:
    """Cached, since step lines differ only in their digits."""
    return _without_quotes(line) != line


def _without_quotes(line: str) -> str:
    line = _STRING.sub(lambda string: _unless_it_quotes_a_reading(line, string), line)
    if introduction := _INTRODUCTION.search(line):
        line = line[: introduction.start()]
    if speech := _SPEECH.search(line):
        line = line[: speech.start()]
    return line


def _unless_it_quotes_a_reading(line: str, string: re.Match[str]) -> str:
    """Keys and numbers in quotes stay, and so does the message of a log that is written as JSON."""
    start = string.start()
    quotes_one = string["open"] is None and " " in string[0] and _READING.search(string[0])
    return '""' if quotes_one and not _MESSAGE_KEY.search(line, max(0, start - 12), start) else string[0]


def begins_a_sample(text: str) -> bool:
    """Whether these lines hold a heading, such as `Sample completion:`, under which a sample may follow."""
    return bool(_HEADING.search(text))
