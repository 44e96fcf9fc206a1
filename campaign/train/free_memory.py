"""How much more shared memory this process may fill."""

import shutil
from pathlib import Path

import psutil

from campaign.base.storage import optional

SHARED_MEMORY = Path("/dev/shm")

# For cgroups v2 and v1: the folder under their root, the files of the limit and the use, and the prefix of
# the page cache's lines in memory.stat.
_V2 = "", "memory.max", "memory.current", ""
_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def free_shared_memory() -> int:
    """The least of the node's available memory, the room in /dev/shm, and that under the job's limits."""
    return min(psutil.virtual_memory().available, shutil.disk_usage(SHARED_MEMORY).free, *cgroup_room())


def cgroup_room(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Bytes left under each limit of this process's cgroups. The page cache counts as free."""
    rooms, lines = [], []
    with optional("read this process's cgroups"):
        lines = own.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with optional(f"read the memory limit in {folder}"):
                if (limit := (folder / limit_file).read_text().strip()).isdecimal():
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    cache = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    rooms.append(int(limit) - int((folder / usage_file).read_text()) + cache)
    return rooms
