"""How long a background thread has kept Python's interpreter lock from the training thread."""

import contextlib
import time
from collections.abc import Iterator

BULK_BYTES = 1 << 20  # from which work on a tensor is nearly all native code that has let go of the lock


class InterpreterTime:
    """The CPU time of the thread that made it, less its bulk work. That errs on the high side."""

    def __init__(self) -> None:
        self._began = time.thread_time()

    @contextlib.contextmanager
    def unless_bulk(self, size: int) -> Iterator[None]:
        """Around copying, hashing, measuring or writing `size` bytes."""
        before = time.thread_time()
        try:
            yield
        finally:
            if size >= BULK_BYTES:
                self._began += time.thread_time() - before

    @property
    def seconds(self) -> float:
        return time.thread_time() - self._began
