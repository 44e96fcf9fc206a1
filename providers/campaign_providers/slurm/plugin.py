"""Slurm's entry point."""

import os
import shutil
from pathlib import Path

from campaign_providers.jobs import Scheduler
from campaign_providers.plugin import SchedulerPlugin

_CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")


def _client(folder: Path, account: str | None) -> Scheduler:
    from campaign_providers.slurm.client import SlurmScheduler

    return SlurmScheduler(folder)


def _is_set_up() -> bool:
    """A distribution's own Slurm clients are often installed where there is no Slurm."""
    sbatch = shutil.which("sbatch")
    if sbatch is None:
        return False
    if Path(sbatch).resolve().parent != Path("/usr/bin"):
        return True
    return "SLURM_CONF" in os.environ or any(Path(f, "slurm.conf").exists() for f in _CONFIG_FOLDERS)


def _hides_others_jobs() -> bool:
    from campaign_providers.slurm.client import has_private_jobs

    return has_private_jobs()


SLURM = SchedulerPlugin(
    client=_client,
    launcher="srun",
    submit_command="sbatch",
    client_variables=("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS"),
    detect=_is_set_up,
    job_variable="SLURM_JOB_ID",
    directive_marker="#SBATCH",
    hides_others_jobs=_hides_others_jobs,
    starts_ranks=True,
)
