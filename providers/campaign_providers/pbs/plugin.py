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
    needs_timer="PBS holds a job that it fails to start, and then no job is left to replace it",
    client_variables=("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER"),
    job_variable="PBS_NODEFILE",
    hostfile_variable="PBS_NODEFILE",
    cpus_variable="NCPUS",
    directive_marker="#PBS",
    directives=_directives,
    revises_jobs=True,
    reservation_pattern=r"[RSM]\d+",
    walltime_step=1,
    adds_nodes_for_exclusions=True,
)
