"""Makes a folder fail, lag or stall for real processes, and counts their calls on it.

It holds for processes that start with `env`, and for their children. The test's own process is left alone.
"""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import require

OPERATIONS = ("open", "stat", "list", "read", "write", "change", "sync")


class Call(NamedTuple):
    number: int  # from 1, over all processes
    pid: int
    host: str
    operation: str
    path: str


def build_library(folder):
    require(sys.platform == "linux" and shutil.which("gcc"), "storage faults need Linux and gcc")
    library, source = folder / "faulty_storage.so", Path(__file__).with_suffix(".c")
    flags = ["-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, "-o", library, source, "-ldl"], check=True)
    return library


class FaultyStorage:
    """Each fault lasts for a `with` block, and takes these keywords to narrow it:

    operations: some of OPERATIONS. path: a part of the path. host: a host name, or `!name` for all others.
    first, last: the numbers of the calls that it holds for, as `count` goes.
    """

    def __init__(self, library, root, control):
        """`control` is a new folder outside `root`."""
        control.mkdir()
        (control / "count").write_bytes(bytes(8))
        self._control, self._rules = control, []
        self.env = {
            "LD_PRELOAD": str(library),
            "FAULTY_STORAGE_ROOT": str(root.resolve()),
            "FAULTY_STORAGE_CONTROL": str(control),
        }

    def failing(self, error=errno.EIO, **where):
        return self._rule("error", error, **where)

    def lagging(self, seconds, **where):
        return self._rule("delay", round(seconds * 1e6), **where)

    def stalled(self, **where):
        return self._rule("stall", 0, **where)

    @property
    def count(self):
        """Of the calls so far, failed or not."""
        return int.from_bytes((self._control / "count").read_bytes(), sys.byteorder)

    def record_calls(self):
        """From now on, forgetting earlier ones."""
        (self._control / "calls").write_bytes(b"")

    def calls(self):
        lines = os.fsdecode((self._control / "calls").read_bytes()).split("\n")[:-1]
        rows = (line.split(" ", 4) for line in lines)
        return sorted(Call(int(number), int(pid), *rest) for number, pid, *rest in rows)

    @contextlib.contextmanager
    def _rule(self, kind, amount, operations=OPERATIONS, path="*", host="*", first=0, last=sys.maxsize):
        assert set(operations) <= set(OPERATIONS), operations
        rule = "\t".join(map(str, (kind, amount, first, last, ",".join(operations), path, host)))
        self._rules.append(rule)
        self._publish()
        try:
            yield
        finally:
            self._rules.remove(rule)
            self._publish()

    def _publish(self):
        draft = self._control / "rules.new"
        draft.write_text("".join(f"{rule}\n" for rule in self._rules))
        draft.replace(self._control / "rules")
