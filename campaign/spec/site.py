"""A machine: its scheduler, queues, launcher and environment."""

from typing import Literal

from campaign.spec.model import Model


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
