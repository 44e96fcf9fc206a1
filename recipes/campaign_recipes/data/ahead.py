"""Reads the next piece of data on another thread, while the model trains on this one."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

# One thread for all: transformers cannot render a chat template on two at once.
_READER = ThreadPoolExecutor(1, "read-ahead")


class ReadAhead(Generic[Key, T]):
    """`read` must depend on its key alone. It then holds no position, and a checkpoint needs none of it."""

    def __init__(self, read: Callable[[Key], T]) -> None:
        self._read = read
        self._begun: dict[Key, Future[T]] = {}

    def get(self, key: Key, then: Key | None) -> T:
        """Starts on `then`, which is likely to be next. Its error is raised only if it is asked for."""
        wanted = self._begun.get(key) or _READER.submit(self._read, key)
        self._begun = {} if then is None else {then: _READER.submit(self._read, then)}
        return wanted.result()
