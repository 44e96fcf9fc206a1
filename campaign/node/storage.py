"""File calls on a node that wait out a fault of the shared file system."""

from __future__ import annotations

import errno
import json
import os
import time

TYPE_CHECKING = False  # shims import this, and `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

PATIENCE_SECONDS = 1800
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5

_PASSING_NAMES = (
    *("EIO", "ESTALE", "ETIMEDOUT", "EAGAIN", "EBUSY", "EINTR", "ENODEV", "ENXIO", "ENOLCK", "ENOLINK"),
    *("ENOTCONN", "ESHUTDOWN", "ECOMM", "EREMOTEIO", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    *("ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "EROFS", "ENOMEM", "ENFILE"),
)
_PASSING = frozenset(getattr(errno, name) for name in _PASSING_NAMES if hasattr(errno, name))


def may_pass(error: OSError) -> bool:
    """Whether the error tells of the file system's health, and not of the path."""
    return error.errno in _PASSING


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this raises OSError when it cannot tell."""
    try:
        os.stat(path)
    except OSError as error:
        if may_pass(error):
            raise
        return False
    return True


def read_json(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def wait_out(call: Callable[[], T], say: Callable[[str], None], patience: float = PATIENCE_SECONDS) -> T:
    """Repeat `call` with backoff while it fails in a way that may pass. `say` is told once."""
    waited, pause = 0.0, FIRST_PAUSE_SECONDS
    while True:
        try:
            return call()
        except OSError as error:
            if not may_pass(error) or waited >= patience:
                raise
            if not waited:
                # The error's name and not its text, which would read as the cause of a later crash.
                name = errno.errorcode.get(error.errno or 0)
                say(f"Waiting for the file system, which answers {name} for {error.filename or 'a file'}.")
        time.sleep(pause)
        waited += pause
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
