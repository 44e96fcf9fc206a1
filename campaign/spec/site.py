"""A machine: its scheduler, queues, launcher and environment."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from typing import Any, Literal

from campaign.spec.model import Model


class Tier(Model):
    """Jobs of up to `max_nodes`, and above the tier before, may run for `max_walltime`."""

    max_nodes: int
    max_walltime: float


class Queue(Model):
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
    name: str = "local"
    scheduler: Literal["local", "slurm", "pbs"] = "local"
    launcher: Literal["local", "srun", "mpiexec", "pals", "mpich", "openmpi"] = "local"
    launcher_args: tuple[str, ...] = ()  # added when ranks are launched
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
    filesystems: tuple[str, ...] = ()  # PBS: `-l filesystems=`
    module_paths: tuple[str, ...] = ()
    node_mtbf: float | None = None  # a prior, in seconds
    survive_node_loss: bool = True  # whether a job that could go on without a node asks to
    defaults: dict[str, Any] = {}  # stage keys as a user writes them, under the campaign's own
