"""A call's `parsl_resource_specification`, with the keys of Parsl's MPI apps, as stage keys."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from campaign.base.errors import BadInput
from campaign.spec import values
from campaign.spec.stage import Stage

_SIZES = ("num_nodes", "ranks_per_node", "num_ranks")
_PREFIX = re.compile(r"\$\{?(PARSL_(MPI|SRUN|APRUN|MPIEXEC)_PREFIX)\b")


def read_sizes(given: Any, stage: str) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise BadInput(f"{stage}: parsl_resource_specification has to be a mapping, and not {given!r}")
    sizes = {}
    for key, value in given.items():
        if key not in _SIZES:
            hint = "; a launcher's options are the site's launcher_args" if key == "launcher_options" else ""
            raise BadInput(
                f"{stage}: a stage cannot honour {key!r} in parsl_resource_specification; "
                f"it takes {', '.join(_SIZES)}{hint}"
            )
        try:
            sizes[key] = values.whole(value, 1)
        except ValueError as error:
            raise BadInput(f"{stage}: parsl_resource_specification: {key}: {error}") from None
    return sizes


def size_keys(sizes: Mapping[str, int], usual_nodes: Callable[[], int], stage: str) -> dict[str, int]:
    """Any two sizes give the third. `num_ranks` alone is spread over the stage's usual nodes."""
    per_node, ranks = sizes.get("ranks_per_node"), sizes.get("num_ranks")
    nodes = sizes.get("num_nodes") or (ranks // per_node if ranks and per_node else usual_nodes())
    if ranks:
        per_node = per_node or ranks // nodes
        if nodes * per_node != ranks:
            raise BadInput(
                f"{stage}: every node runs the same number of ranks, which parsl_resource_specification "
                f"{dict(sizes)} does not allow on {max(nodes, 1)} nodes"
            )
    return {"nodes": nodes} | ({"ranks_per_node": per_node} if per_node else {})


def size_variables(stage: Stage) -> dict[str, str]:
    """Those of Parsl's MPI executor that the command names.

    Not all, since a finished stage reruns when its `env` changes, and must not for its size alone.
    """
    sizes = zip(_SIZES, (stage.nodes, stage.ranks_per_node, stage.nodes * stage.ranks_per_node), strict=True)
    variables = {f"PARSL_{key.upper()}": str(size) for key, size in sizes}
    return {name: size for name, size in variables.items() if name in str(stage.command)}


def refuse_prefix(command: object, launch: str, stage: str) -> None:
    """A launcher's prefix is empty in a stage, which is right only where each rank runs the command."""
    if launch != "ranks" and (prefix := _PREFIX.search(str(command))):
        raise BadInput(f"{stage}: ${prefix[1]} starts no ranks in a stage; leave `launch` at ranks")
