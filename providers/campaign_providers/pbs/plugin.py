"""PBS's entry point."""

from collections.abc import Sequence
from pathlib import Path

from campaign_providers.jobs import Scheduler
from campaign_providers.plugin import SchedulerPlugin


def _client(folder: Path, account: str | None) -> Scheduler:
    from campaign_providers.pbs.client import PbsScheduler

    return PbsScheduler(folder, account)


def _directives(given: Sequence[str], filesystems: Sequence[str]) -> Sequence[str]:
    """Asks for the site's file systems, unless one of its directives already does."""
    if not filesystems or any("filesystems=" in directive for directive in given):
        return given
    return (f"-l filesystems={':'.join(filesystems)}", *given)


PBS = SchedulerPlugin(
    client=_client,
    launcher="mpiexec",
    submit_command="qsub",
    job_variable="PBS_NODEFILE",
    hostfile_variable="PBS_NODEFILE",
    directive_marker="#PBS",
    directives=_directives,
    reservation_pattern=r"[RSM]\d+",
)
