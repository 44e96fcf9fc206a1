"""Standard output is for the result; with `--json`, everything else goes to standard error."""

import json
import re
import sys
from typing import Any

printed_json = False

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: Any) -> None:
    global printed_json
    printed_json = True
    print(json.dumps(value, indent=1))


def plain(text: str) -> str:
    """Drop control characters: reasons quote log lines, which may hold escape sequences."""
    return _CONTROL.sub("", text)


def say(text: str, as_json: bool = False) -> None:
    print(plain(text), file=sys.stderr if as_json else sys.stdout)
