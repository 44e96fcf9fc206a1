"""Copies of a rank's stdout or stderr in files that the user has named. The job's log still gets it all."""

from __future__ import annotations

import os

from campaign.node.diagnostics import ignoring, say


class StreamCopy:
    """Appends to a file that all ranks and attempts share. An error costs the copy, and not the training."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._has_failed = False

    def write(self, data: bytes) -> None:
        try:
            if self._descriptor is None:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            if not self._has_failed:  # by number, since the log is searched for the words of storage errors
                say(f"Some output is missing from {self._path} (errno {error.errno}); this log has it.")
            self._has_failed = True
            stale, self._descriptor = self._descriptor, None
            if stale is not None:
                with ignoring("close a copy of the output"):
                    os.close(stale)


class StdoutPipe:
    """A process that is started inside the `with` block has this pipe as its stdout."""

    def __enter__(self) -> int:
        """The end to read."""
        source, sink = os.pipe()
        self._own = os.dup(1)
        os.dup2(sink, 1)
        os.close(sink)
        return source

    def __exit__(self, *_: object) -> None:
        os.dup2(self._own, 1)
        os.close(self._own)
