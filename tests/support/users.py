"""Ordinary users for tests. They are bare ids that share a group, and acting as one needs root."""

import os
import shlex
import shutil
import stat
import sys
from pathlib import Path

from tests.support.cluster import require

ALICE, BOB, STRANGER, TEAM = 4001, 4002, 4003, 4100

_NEEDED = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])}


def require_users():
    tools = all(map(shutil.which, ("setpriv", "unshare")))
    require(os.geteuid() == 0 and tools, "acting as other users needs root, setpriv and unshare")


def as_user(uid):
    """The words to put before a command.

    Python or the package may lie under a closed folder, such as root's home. The command then gets a mount
    namespace in which that folder is open, and holds nothing else.
    """
    groups = "--clear-groups" if uid == STRANGER else f"--groups={TEAM}"
    become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups]
    closed = {path: folder for path in sorted(_NEEDED) if (folder := _closed_above(path))}
    if not closed:
        return become
    lines = [f"exec {fd}<{shlex.quote(str(path))}" for fd, path in enumerate(closed, 5)]
    lines += [f"mount -t tmpfs -o mode=755 none {shlex.quote(str(folder))}" for folder in {*closed.values()}]
    for fd, path in enumerate(map(shlex.quote, map(str, closed)), 5):
        lines += [
            f"(umask 022; mkdir -p {path})",
            f"mount -c --bind /proc/self/fd/{fd} {path}",
            f"exec {fd}<&-",
        ]
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*lines, 'exec "$@"']), "sh", *become]


def _closed_above(path):
    return next((each for each in reversed(path.parents) if not each.stat().st_mode & stat.S_IXOTH), None)
