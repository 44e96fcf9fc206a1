"""Text files as people's editors save them."""

import codecs
from pathlib import Path

from campaign.base.errors import BadInput

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The encoding of a file that starts with these (four or more) bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[0] and head[2] and not head[1] and not head[3]:
        return "utf-16-le"
    if len(head) >= 4 and head[1] and head[3] and not head[0] and not head[2]:
        return "utf-16-be"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """Read a user's file whole, with `\\n` for every line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    try:
        text = data.decode(encoding_of(data[:4]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def format_rate(per_second: float, unit: str) -> str:
    """Such as `23.5 GB/s`."""
    prefixes = ("", "k", "M", "G", "T", "P")
    power = sum(per_second >= 999.5 * 1000**below for below in range(len(prefixes) - 1))
    return f"{per_second / 1000**power:.3g} {prefixes[power]}{unit}/s"
