"""Tells a line that reports an error from one that only quotes it.

Generated samples, prompts, data rows, settings and advice can hold any error message. This module judges
one line by the text before the message; `samples.py` judges messages that stand on lines of their own.
"""

import re
from functools import lru_cache

from campaign.logs.lines import with_zeros

# What programs call the text that they train on or generate.
TEXT_NAMES = (
    *("sample", "prompt", "completion", "response", "generation", "generated", "question", "answer"),
    *("instruction", "prediction", "reference", "example", "text", "row", "document", "assistant", "user"),
    *("chosen", "rejected", "rollout", "decoded", "ground_truth", "model output", "content", "reply"),
)
# Such a name as a title: "Prompt:", "Sample 3 of the training set:", "[response]", "generated_text=".
TITLE = (
    rf"(?<![a-z/.])(?:{'|'.join(TEXT_NAMES)})s?"
    r"(?:[ _#/-]+(?:\d+|outputs?|inputs?|at|step|of|from|for|the|training|data|set|model|str))*"
    r"(?: ?[(\[][^()\[\]]{0,40}[)\]])?"
)
# After such a name, a number is a metric: "samples: 4096 |", "'rewards/chosen': nan,".
_MEASURE = r""" *["']?-?(?:\d[\d.e+-]*|nan|inf)["']?(?: *[|,;]|\s+[\w/]+ ?[:=])"""
_LEVEL = r"[ \[]*(?-i:ERROR|FATAL|CRITICAL)\b"  # before it stands a logger's name: "[rollout] ERROR"
_TITLED = re.compile(
    rf"""(?i){TITLE}["']? ?(?:[:=>\]]|->)(?!{_MEASURE}|{_LEVEL})|<\|\w+\|>|(?<![\w-])(?-i:[QA]): """
)
# The exceptions left out are about data, and their messages quote it.
_FAILURE = re.compile(
    r"(?i)\b(?:fail(?:ed|ure)?|fatal|critical|abort(?:ed|ing)?|assert(?:ion)?|panicked|what(?=\(\))|"
    r"(?!(?:value|key|type|index|assertion|\w*decode)error)[a-z]*(?:error|exception))\b"
)
_ADVICE = re.compile(
    r"(?i)\b(?:(?:if|when|should) (?:you|we|i|it|the job|a run)|in case|how (?:do|to|can)|why (?:do|does|is)|"
    r"i (?:get|got|see|keep)|such as|for example|(?:previous|last|earlier) (?:attempt|run|job)|"
    r"will (?:\w+ ){1,3}(?:on|if|when)|(?:watching|checking|looking|scanning) for|"
    r"(?:said|says|saw|mention(?:s|ed)|explain|about|known as)(?= ))\b|\be\.g\.|\b(?:hint|tip):"
)
_SETTING = re.compile(
    r"""(?:^\s*[-*]\ (?:\w+:\ )?              # an item of a list
      | ^\s+[a-z]+_\w+:\s                     # a key of a nested mapping
      | \b\w+_(?i:on|if|when|patterns?|regex|errors|signatures?)(?:_\w+)?\ ?[:=]
      | ^(?:export\ )?[A-Z][A-Z0-9_]+=        # a variable of the environment
      | \w\ \.{4,}\                           # Megatron's table of arguments
      | ^\s*(?:\#\ |[│┃║])                    # a comment, a cell of a table
    )""",
    re.VERBOSE,
)
# An apostrophe within a word neither opens nor closes a string. The last string may be open.
_STRING = re.compile(
    r""""(?:[^"\\]|\\.?)*+(?:"|$())|`[^`]*+(?:`|'|$())|“[^”]*+(?:”|$())"""
    r"""|(?<!\w)b?'(?:[^'\\]|\\.?|(?<=\w)'(?=\w))*+(?:'|$())"""
)
_ERROR_RECORD = re.compile(r"""(?i)["'](?:level|levelname|severity)["']: ?["'](?:error|critical|fatal)""")


def is_quoted(body: str, position: int) -> bool:
    """Whether the message at this position of a line, given without its labels, is only quoted."""
    if not position or not _introduces_quote(with_zeros(body[:position])):
        return False
    return not _ERROR_RECORD.search(body)  # a structured log has every message in quotation marks


def has_title(before: str) -> bool:
    """Whether the text holds a title such as "Prompt:", other than in "failed on sample 5:"."""
    title = _TITLED.search(before)
    return title is not None and not reports_failure(before[: title.start()])


def reports_failure(text: str) -> bool:
    return bool(_FAILURE.search(text))


@lru_cache(maxsize=1024)
def _introduces_quote(before: str) -> bool:
    """Cached, since the lines of a flood differ only in their digits."""
    if has_title(before) or _SETTING.search(before):
        return True
    advice = _ADVICE.search(before)
    if advice and not reports_failure(before[: advice.start()]):
        return True
    strings = list(_STRING.finditer(before))
    if not strings or strings[-1].lastindex is None:
        return False
    # Libraries put their own messages in quotation marks too: "Cuda failure 'unspecified launch failure'".
    introduction = before[: strings[-1].start()]
    return "{" in introduction or not reports_failure(_STRING.sub("", introduction))
