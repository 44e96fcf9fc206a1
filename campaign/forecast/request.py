"""From the command line's words to the stages that are simulated. Bad input raises `BadInput`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from campaign.base.durations import format_duration, parse_duration
from campaign.base.errors import BadInput
from campaign.forecast.shapes import longest_walltime, with_advised_spares
from campaign.policy.interval import ASSUMED_NODE_MTBF
from campaign.spec.load import resolve_stage
from campaign.spec.problems import listing
from campaign.spec.queues import choose_queue
from campaign.spec.site import Site
from campaign.spec.sites import resolve_site
from campaign.spec.stage import Stage

MOST_NODES = 1_000_000


@dataclass(frozen=True)
class JobShape:
    """What the user has said of the job."""

    nodes: int | None = None
    spares: int | None = None
    walltime: float | None = None

    def __post_init__(self) -> None:
        if self.nodes is not None and not 1 <= self.nodes <= MOST_NODES:
            raise BadInput(f"--nodes must be from 1 to {MOST_NODES:,}, not {self.nodes}")


@dataclass(frozen=True)
class Measured:
    """What a run has shown of one stage."""

    stage: Stage  # as it last trained
    costs: Mapping[str, float]  # by their names in `Assumptions`
    can: tuple[str, ...]  # what its trainer said


def read_duration(flag: str, typed: str | None, least: float = 1) -> float | None:
    if typed is None:
        return None
    try:
        seconds = parse_duration(typed)
    except BadInput as error:
        raise BadInput(f"{flag}: {error}") from None
    if seconds < least:
        raise BadInput(f"{flag} must be at least {format_duration(least)}, not {typed}")
    return seconds


def read_work(typed: Sequence[str], stages: Sequence[Stage]) -> dict[str, float]:
    """`STAGE=TIME` is for one stage, and a bare `TIME` for all the others."""
    names = [stage.name for stage in stages]
    work: dict[str, float] = {}
    for entry in sorted(typed, key=lambda entry: "=" in entry):
        name, _, span = entry.rpartition("=")
        if name and name not in names:
            raise BadInput(f"--work: there is no stage {name}; the stages are {listing(names)}")
        work |= dict.fromkeys([name] if name else names, read_duration("--work", span) or 0)
    return work


def stage_for_nodes(shape: JobShape, site_name: str | None, node_mtbf: float | None) -> Stage:
    """A stage for a bare node count: the longest job that the site allows, with the advised spares."""
    if shape.nodes is None:
        raise BadInput("give a campaign file, or a node count such as --nodes 2048")
    site = resolve_site(site_name, Path()) if site_name else Site(name="any cluster", scheduler="slurm")
    site = site.model_copy(update={"needs_account": False})
    walltime = shape.walltime or longest_walltime(site, shape.nodes)
    # Resolved for the site's defaults only: the queues come in once the spares are known.
    stage = resolve_stage("training", {"command": "true"}, site.model_copy(update={"queues": {}}), {}, Path())
    stage = stage.model_copy(
        update={"site": site, "command": None, "nodes": shape.nodes, "walltime": walltime}
    )
    if shape.spares is not None:
        return reshape([stage], shape)[0]
    return with_advised_spares(stage, node_mtbf or site.node_mtbf or ASSUMED_NODE_MTBF)


def largest_stage(stages: Sequence[Stage]) -> Stage:
    return max(stages, key=lambda stage: (stage.nodes, stage.walltime))


def reshape(stages: Sequence[Stage], shape: JobShape) -> list[Stage]:
    """Give the largest stage this shape, if a queue takes it."""
    largest = largest_stage(stages)
    changed = largest.model_copy(update={key: new for key, new in vars(shape).items() if new is not None})
    if changed.min_nodes and changed.min_nodes > changed.nodes:
        raise BadInput(f"--nodes is below the min_nodes of {changed.name}, which is {changed.min_nodes}")
    choose_queue(changed)
    return [changed if stage is largest else stage for stage in stages]
