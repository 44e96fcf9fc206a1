"""What a scheduler declares about itself, so that no other code has to know it by name."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign_providers.jobs import Scheduler


@dataclass(frozen=True, kw_only=True)
class SchedulerPlugin:
    """The object that an entry point in `campaign.schedulers` names."""

    # From a folder for its job scripts and state, and the account. It is called often: do no I/O in it.
    client: Callable[[Path, str | None], Scheduler]
    launcher: str  # starts ranks, unless the site names another
    submit_command: str | None = None  # a campaign does not start unless this is on the PATH
    # Whether this is one of its login nodes, for `doctor`. By default, whether `submit_command` is found.
    detect: Callable[[], bool] | None = None
    job_variable: str | None = None  # set inside its jobs, which is how `launch` recognises them
    hostfile_variable: str | None = None  # for `launch: once`, it is pointed at the attempt's hosts
    cpus_variable: str | None = None  # it sets OMP_NUM_THREADS in every job, to the value of this variable
    directive_marker: str | None = None  # such as #PBS; users may leave it in front of their directives
    # From a site's directives and its file systems, the directives of a job.
    directives: Callable[[Sequence[str], Sequence[str]], Sequence[str]] = lambda given, filesystems: given
    reservation_pattern: str | None = None  # queues that match are passed on, though the site lists none such
    starts_ranks: bool = False  # its controller takes part in every launch, so `launch` waits out an outage
    on_this_machine: bool = False  # jobs start at once where they are submitted, and cost nothing to poll
    walltime_step: int = 60  # seconds; it rounds a walltime up to a multiple of this
    adds_nodes_for_exclusions: bool = False  # it asks for up to one more node for each excluded host
    revises_jobs: bool = False  # `exclude` is to be called whenever a waiting job is looked at
    needs_timer: str | None = None  # why its chains can end with no job left to mend them
    client_variables: tuple[str, ...] = ()  # by which its clients find the server; a timer is given them
    # Whether its client may call another user's job ended, because it is not shown.
    hides_others_jobs: Callable[[], bool] = lambda: False

    def is_here(self) -> bool:
        """Whether this machine looks like one that submits to it."""
        if self.detect:
            return self.detect()
        return self.submit_command is not None and shutil.which(self.submit_command) is not None
