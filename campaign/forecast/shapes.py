"""How many spares a job needs, and which other shapes of job the site's queues allow."""

import logging
import math
from statistics import NormalDist

from campaign.base.errors import BadInput
from campaign.spec.queues import choose_queue, most_nodes, takes
from campaign.spec.site import Queue, Site
from campaign.spec.stage import Stage

COVERED = 0.99  # the share of jobs that never run out of spares
USUAL_WALLTIME = 24 * 3600  # where the site sets no limit

log = logging.getLogger(__name__)


def advised_spares(nodes: int, node_mtbf: float, walltime: float) -> int:
    """Enough for nearly every job, even if each failure costs a node; never more than the nodes."""
    expected = nodes * walltime / node_mtbf
    if expected > 500:  # the terms below would underflow
        return min(nodes, math.ceil(expected + NormalDist().inv_cdf(COVERED) * math.sqrt(expected)))
    spares, term = 0, math.exp(-expected)
    covered = term
    while covered < COVERED:
        spares += 1
        term *= expected / spares
        covered += term
    return min(nodes, spares)


def _walltimes(queue: Queue, nodes: int) -> list[float]:
    """The queue's limits under which it takes that many nodes."""
    limits = [queue.max_walltime, *(tier.max_walltime for tier in queue.tiers)]
    return [limit for limit in limits if limit and takes(queue, nodes, limit)]


def longest_walltime(site: Site, nodes: int) -> float:
    """Of the queue that such a job would go to."""
    named = site.queues.get(site.queue or "")
    for queue in [named] if named else [queue for queue in site.queues.values() if queue.automatic]:
        if walltimes := _walltimes(queue, nodes):
            return max(walltimes)
    return USUAL_WALLTIME


def with_advised_spares(stage: Stage, node_mtbf: float) -> Stage:
    """Or with as many as its queue has room for. Raises `BadInput` if no queue takes the stage."""
    spares = advised_spares(stage.nodes, node_mtbf, stage.walltime)
    advised = stage.model_copy(update={"spares": spares})
    if _is_allowed(advised):
        return advised
    queue = choose_queue(stage.model_copy(update={"spares": 0}))[1]
    room = (most_nodes(queue, stage.nodes, stage.walltime) or stage.nodes) - stage.nodes
    return stage.model_copy(update={"spares": min(spares, room)})


def _is_allowed(stage: Stage) -> bool:
    try:
        choose_queue(stage)
    except BadInput as error:
        log.debug("No queue takes this job shape: %s", error)
        return False
    return True


def other_shapes(stage: Stage, node_mtbf: float) -> list[Stage]:
    """The same nodes with the advised spares, with none, for half the time, and in each queue at length."""
    site, own_queue = stage.site, choose_queue(stage)[0]
    lengths = [(own_queue, stage.walltime), (own_queue, stage.walltime / 2)]
    for name, queue in site.queues.items():
        if (queue.automatic and queue.chaining) or name == own_queue:
            limits = _walltimes(queue, stage.nodes)
            if limits:
                lengths.append((name, max(limits)))
    shapes = [stage.model_copy(update={"spares": 0, "queue": own_queue})]
    for queue_name, walltime in lengths:
        try:
            resized = stage.model_copy(update={"queue": queue_name, "walltime": walltime})
            shapes.append(with_advised_spares(resized, node_mtbf))
        except BadInput as error:
            log.debug("Leaving out a job shape: %s", error)
    distinct = {(shape.queue, shape.walltime, shape.spares): shape for shape in shapes if _is_allowed(shape)}
    distinct.pop((own_queue, stage.walltime, stage.spares), None)
    return list(distinct.values())
