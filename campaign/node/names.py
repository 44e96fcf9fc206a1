"""One spelling for each host."""

from __future__ import annotations

import re

_ADDRESS = re.compile(r"\d+(\.\d+){3}$")
_INTERFACE = re.compile(r"-hsn\d*$")


def short_host(name: str) -> str:
    """The form by which hosts are compared: no domain, no `-hsn0`, lower case."""
    name = name.strip().lower()
    return name if _ADDRESS.match(name) else _INTERFACE.sub("", name.partition(".")[0])
