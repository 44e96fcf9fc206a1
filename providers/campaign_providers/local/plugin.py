"""The local scheduler's entry point."""

from pathlib import Path

from campaign_providers.jobs import Scheduler
from campaign_providers.plugin import SchedulerPlugin


def _client(folder: Path, account: str | None) -> Scheduler:
    from campaign_providers.local.client import LocalScheduler

    return LocalScheduler(folder)


LOCAL = SchedulerPlugin(client=_client, launcher="local", on_this_machine=True, walltime_step=1)
