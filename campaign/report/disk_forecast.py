"""When the disks that hold checkpoints will be full, at the present rate of saving and net of pruning.

It reads one manifest for each running stage, and asks each file system for its free space. No checkpoint is
looked at. A quota counts only where the file system reports it as the folder's free space.
"""

import functools
import itertools
import logging
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.manifest import COMPANIONS, read_manifest
from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State

RECENT_SAVES = 10
RETAINED_BESIDES = 2  # beyond `keep`: the one being written, and one to roll back to

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DiskGrowth:
    """How one stage fills its disk, in bytes and seconds."""

    rate: float  # until it has as many checkpoints as it keeps
    lasting_rate: float  # from then on
    headroom: float  # what it adds until then
    seconds_left: float | None  # until its last step

    def after(self, seconds: float) -> float:
        return min(self.rate * seconds, self.headroom + self.lasting_rate * seconds)

    def by_its_end(self) -> float:
        """With no known end, only what is sure to come."""
        return self.headroom if self.seconds_left is None else self.after(self.seconds_left)


def seconds_until_full(free: float, growths: Sequence[DiskGrowth]) -> float | None:
    """If all the stages go on saving. None if pruning keeps up."""
    if not any(each.lasting_rate for each in growths) and sum(each.headroom for each in growths) <= free:
        return None
    early, late = 0.0, 1.0
    while sum(each.after(late) for each in growths) < free:
        early, late = late, 2 * late
    while late - early > 1e-3 * late and late > 1:
        middle = (early + late) / 2
        early, late = (
            (middle, late) if sum(each.after(middle) for each in growths) < free else (early, middle)
        )
    return late


def disk_forecasts(state: State, stages: Mapping[str, Record]) -> list[Record]:
    """One for each file system on which a running stage has saved twice. `stages` are those of `status`."""
    disks: dict[tuple[int, int], tuple[Path, int, list[DiskGrowth]]] = {}
    for name, shown in stages.items():
        version = state.plans.stages[name]
        try:
            if shown["state"] == "running" and (growth := _growth(state, version, shown["eta_s"])):
                folder = state.run.checkpoint_folder(version)
                space = os.statvfs(folder)
                disk = (folder.stat().st_dev, space.f_blocks)  # two quotas on one device differ in size
                disks.setdefault(disk, (folder, space.f_bavail * space.f_frsize, []))[2].append(growth)
        except (OSError, CampaignError) as error:
            log.debug("Cannot tell how fast %s fills its disk: %s", name, error)
    return [
        {
            "path": str(folder),
            "free_bytes": free,
            "bytes_per_s": sum(each.lasting_rate for each in growths),
            "full_in_s": seconds_until_full(free, growths),
            "full_before_end": sum(each.by_its_end() for each in growths) > free,
        }
        for folder, free, growths in disks.values()
    ]


def _growth(state: State, version: StageVersion, seconds_left: float | None) -> DiskGrowth | None:
    generation, settings = state.history.generation(version), version.stage.checkpoints
    own = (step for step in reversed(list(generation.committed_at)) if step not in generation.adopted)
    steps = sorted(itertools.islice(own, RECENT_SAVES))
    times = sorted(generation.committed_at[step] for step in steps)
    if len(steps) < 2 or not generation.checkpoints:
        return None
    newest = max(generation.checkpoints)
    manifest = state.run.checkpoint_manifest(version.stage.name, version.generation, newest)
    size = _size_in(manifest, generation.committed_at[newest])
    interval = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    if not size or interval <= 0:
        return None
    rate = size / interval
    if settings.keep is None or newest in generation.guessed:  # nothing is pruned
        return DiskGrowth(rate, rate, 0, seconds_left)
    stride = statistics.mode(later - earlier for earlier, later in itertools.pairwise(steps))
    every = settings.keep_every
    kept_share = stride / math.lcm(stride, every) if every else 0
    prunable = [
        step
        for step in generation.checkpoints
        if step not in generation.adopted and not (every and step % every == 0)
    ]
    to_come = max(1, settings.keep + RETAINED_BESIDES - len(prunable))
    return DiskGrowth(rate, rate * kept_share, size * to_come, seconds_left)


@functools.lru_cache(maxsize=64)
def _size_in(manifest_file: Path, committed_at: float) -> int:
    """A step that is saved again after a rollback has another `committed_at`, and so is read again."""
    manifest = read_manifest(manifest_file) or {}
    files = (*manifest.get("files", {}).values(), *manifest.get(COMPANIONS, {}).values())
    return sum(file.get("size", 0) for file in files)
