"""Choose a scheduler by name or by what is on this machine, loading only that one's client."""

import logging
import os
from pathlib import Path

from campaign_providers.jobs import Scheduler
from campaign_providers.plugin import SchedulerPlugin
from campaign_providers.registry import PluginError, Registry
from campaign_providers.third_party import ThirdPartyScheduler

log = logging.getLogger(__name__)

SchedulerKind = str  # a name in SCHEDULERS
DEFAULT_SCHEDULER = "local"
SCHEDULERS = Registry(
    "scheduler",
    "campaign.schedulers",
    SchedulerPlugin,
    {
        "local": "campaign_providers.local.plugin:LOCAL",
        "slurm": "campaign_providers.slurm.plugin:SLURM",
        "pbs": "campaign_providers.pbs.plugin:PBS",
    },
)


def scheduler_client(kind: SchedulerKind, folder: Path, account: str | None = None) -> Scheduler:
    """`folder` is created on the first submission. It takes job scripts, and the local scheduler's state."""
    plugin = SCHEDULERS.load(kind)
    if kind in SCHEDULERS.builtin:
        return plugin.client(folder, account)
    try:
        return ThirdPartyScheduler(kind, plugin.client(folder, account))
    except Exception as error:  # another package's code
        raise PluginError(f"the scheduler {kind} has no working client: {error!r}") from error


def scheduler_of_this_machine() -> str:
    """The scheduler that this machine seems to submit to."""
    for name, plugin in SCHEDULERS.working():
        try:
            if plugin.is_here():
                return name
        except Exception as error:  # another package's code
            log.warning("The scheduler %s cannot tell whether it is here: %r", name, error)
    return DEFAULT_SCHEDULER


def scheduler_of_this_job() -> str:
    """The scheduler in whose job this process runs. Another package's wins, as it may run inside Slurm's."""
    for name, plugin in SCHEDULERS.working():
        if plugin.job_variable and plugin.job_variable in os.environ:
            return name
    return DEFAULT_SCHEDULER
