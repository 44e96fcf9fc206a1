"""A machine: its scheduler, queues, launcher and environment."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from typing import Any

from campaign.spec.model import Model
from campaign_providers.clients import SCHEDULERS
from campaign_providers.launchers import LAUNCHERS, Launcher
from campaign_providers.plugin import SchedulerPlugin


class Tier(Model):
    """Jobs of up to `max_nodes`, and above the tier before, may run for `max_walltime`."""

    max_nodes: int
    max_walltime: float


class Queue(Model):
    """The jobs that a queue takes, and what they may do. None is no limit."""

    min_nodes: int = 1
    max_nodes: int | None = None
    min_walltime: float = 0
    max_walltime: float | None = None
    tiers: tuple[Tier, ...] = ()  # smallest first
    max_jobs: int | None = None  # of one user, running or queued
    chaining: bool = True  # whether a job in it may submit another
    automatic: bool = True  # whether it may be chosen when no queue is named
    qos: bool = False  # Slurm: a QOS and not a partition


class Site(Model):
    """Everything that a job needs to know of its machine. Earlier releases refuse new fields here."""

    name: str = "local"
    scheduler: str = "local"  # a plugin's name
    launcher: str = "local"  # a plugin's name
    launcher_args: tuple[str, ...] = ()  # written for ranks; other launches get those that apply
    cpu_bind: str | None = None
    account: str | None = None
    queue: str | None = None
    directives: tuple[str, ...] = ()
    select: str = ""
    modules: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    env: dict[str, str] = {}
    ranks_per_node: int = 1
    devices_per_node: int = 0  # what a healthy node shows; 0 skips the check
    node_local: str | None = None  # a folder on each node's own disk
    python: str | None = None  # runs recipes and functions; by default the one that runs `campaign`
    needs_account: bool = False
    queues: dict[str, Queue] = {}  # best first; with none, any request is passed on
    chaining: bool = True  # whether a job may submit another
    scrontab: tuple[str, ...] = ()  # the options of a timer; only `check` reads them
    filesystems: tuple[str, ...] = ()  # PBS: `-l filesystems=`
    module_paths: tuple[str, ...] = ()
    node_mtbf: float | None = None  # a prior, in seconds
    survive_node_loss: bool = True  # whether a job that could go on without a node asks to
    defaults: dict[str, Any] = {}  # stage keys as a user writes them, under the campaign's own

    @property
    def scheduler_plugin(self) -> SchedulerPlugin:
        return SCHEDULERS.load(self.scheduler)

    @property
    def launcher_plugin(self) -> Launcher:
        return LAUNCHERS.load(self.launcher)

    @property
    def is_local(self) -> bool:
        """Whether its jobs run on this machine."""
        return self.scheduler_plugin.on_this_machine
