"""Choose a scheduler client, loading only that one."""

from pathlib import Path
from typing import Literal

from campaign_providers.jobs import Scheduler

SchedulerKind = Literal["local", "slurm", "pbs"]


def scheduler_client(kind: SchedulerKind, folder: Path, account: str | None = None) -> Scheduler:
    """`folder` is created on the first submission. It takes job scripts, and the local scheduler's state."""
    if kind == "local":
        from campaign_providers.local.client import LocalScheduler

        return LocalScheduler(folder)
    if kind == "slurm":
        from campaign_providers.slurm.client import SlurmScheduler

        return SlurmScheduler(folder)
    if kind == "pbs":
        from campaign_providers.pbs.client import PbsScheduler

        return PbsScheduler(folder, account)
    raise ValueError(f"unknown scheduler {kind!r}; choose local, slurm or pbs")
