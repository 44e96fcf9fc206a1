"""The `spawn` launcher: one process for each rank, on this machine."""

from campaign.plugins import Launch, Launcher, Placement


def _build(placement: Placement, argv: tuple[str, ...], env: dict[str, str]) -> list[Launch]:
    """A cluster's launcher would return one command, such as `mpiexec ...`, that reaches the hosts."""
    return [Launch(argv, env | {"SPAWN_RANK": str(rank)}) for rank in range(placement.ranks)]


SPAWN = Launcher(rank_variables=("SPAWN_RANK",), build=_build, virtual_nodes=True, may_use_mpi=False)
