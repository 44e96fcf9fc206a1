"""Going on after an error that does not matter, with a line in the log."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def tolerating(log: logging.Logger, action: str, *errors: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, and logs "Cannot ACTION" at the debug level."""
    try:
        yield
    except errors as error:
        log.debug("Cannot %s: %r", action, error)
