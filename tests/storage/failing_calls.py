"""Makes this process's file-system calls under one folder fail, counted across all of its threads.

Only for a forked child: nothing is undone.
"""

import builtins
import contextlib
import errno
import io
import itertools
import os
import sys
import threading

from campaign.base import clock
from campaign.base.storage import FIRST_PAUSE_SECONDS

OUTAGE_SECONDS = 600

ONCE, OUTAGE, LOST_REPLY = MODES = ("once", "outage", "lost-reply")

_PLAIN = (
    "stat lstat listdir open mkdir rename replace unlink rmdir fsync utime chmod readlink read write pread"
)
_CHANGING = {"mkdir", "rename", "replace", "unlink", "rmdir", "fsync"}


class SkippingClock(clock.Clock):
    """Real time, but a long sleep is skipped. A short one waits for a real process, so it is kept."""

    def __init__(self):
        self.skipped = 0.0
        self.ahead = 0.0  # of the time of day alone, to reach a deadline

    def now(self):
        return super().now() + self.skipped + self.ahead

    def monotonic(self):
        return super().monotonic() + self.skipped

    def sleep(self, seconds):
        if seconds < FIRST_PAUSE_SECONDS:
            super().sleep(seconds)
        else:
            self.skipped += seconds
            super().sleep(0)


class FailingCalls:
    """Call number `at` fails. In the mode OUTAGE so do all after it, for ten minutes on the clock.

    With LOST_REPLY a call that changes something is carried out, and then reported to have failed.
    """

    def __init__(self, root, at=None, mode=ONCE, only_from=""):
        self.calls = []  # each one's thread and name
        self._root, self._at, self._mode, self._only_from = str(root), at, mode, only_from
        self._numbers, self._back_at = itertools.count(), float("-inf")
        self._own, self._readlink = threading.local(), os.readlink

    @contextlib.contextmanager
    def uncounted(self):
        """For the trainer, which suffers an outage but is not ours to test."""
        self._own.uncounted = True
        try:
            yield
        finally:
            self._own.uncounted = False

    def _is_ours(self, target, dir_fd=None):
        if isinstance(target, int) or dir_fd is not None:
            target = self._readlink(f"/proc/self/fd/{target if dir_fd is None else dir_fd}")
        return os.fsdecode(target).startswith(self._root)

    def _is_counted(self):
        frame = sys._getframe()
        while self._only_from and frame and not frame.f_code.co_filename.endswith(self._only_from):
            frame = frame.f_back
        return frame is not None and not getattr(self._own, "uncounted", False)

    def _call(self, name, function, target, *arguments, **keywords):
        if not self._is_ours(target, keywords.get("dir_fd")):
            return function(*arguments, **keywords)
        fails = clock.monotonic() < self._back_at
        if not fails and self._is_counted():
            self.calls.append((threading.current_thread().name, name))
            fails = next(self._numbers) == self._at
            if fails and self._mode == OUTAGE:
                self._back_at = clock.monotonic() + OUTAGE_SECONDS
        if not fails:
            return function(*arguments, **keywords)
        if self._mode == LOST_REPLY and name in _CHANGING:
            function(*arguments, **keywords)
        code = errno.ESTALE if (self._at or 0) % 2 else errno.EIO
        raise OSError(code, os.strerror(code), None if isinstance(target, int) else os.fsdecode(target))

    def _wrapped(self, name, function, place=0):
        return lambda *given, **keywords: self._call(name, function, given[place], *given, **keywords)

    def install(self):
        for name in _PLAIN.split():
            setattr(os, name, self._wrapped(name, getattr(os, name)))
        os.symlink = self._wrapped("symlink", os.symlink, place=1)
        os.scandir = self._scandir(self._wrapped("scandir", os.scandir))
        builtins.open = io.open = self._open(io.open)

    def _scandir(self, scandir):
        failing = self

        class Entry:
            def __init__(self, entry):
                self._entry = entry

            def __getattr__(self, name):
                return getattr(self._entry, name)

            def __fspath__(self):
                return self._entry.path

            def stat(self, **keywords):
                return failing._call("stat", self._entry.stat, self._entry.path, **keywords)

        class Listing(list):
            def __enter__(self):
                return self

            def __exit__(self, *_):
                pass

        def listing(folder):
            with scandir(folder) as entries:
                return Listing(map(Entry, entries))

        return lambda folder: listing(folder) if self._is_ours(folder) else scandir(folder)

    def _open(self, real_open):
        failing = self

        class File(io.FileIO):
            def read(self, size=-1):
                return failing._call("read", super().read, self.fileno(), size)

            def readall(self):
                return failing._call("read", super().readall, self.fileno())

            def readinto(self, buffer):
                return failing._call("read", super().readinto, self.fileno(), buffer)

            def write(self, data):
                return failing._call("write", super().write, self.fileno(), data)

        def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **keywords):
            if not self._is_ours(file):
                return real_open(file, mode, buffering, encoding, errors, newline, **keywords)
            bare = mode.replace("b", "").replace("t", "")
            raw = File(file, bare) if isinstance(file, int) else self._call("open", File, file, file, bare)
            if buffering == 0:
                return raw
            kind = (
                io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
            )
            return (
                kind(raw)
                if "b" in mode
                else io.TextIOWrapper(kind(raw), encoding or "utf-8", errors, newline)
            )

        return open_file
