"""Which queue takes a stage's jobs."""

import re

from campaign.base.durations import format_duration
from campaign.base.errors import BadInput
from campaign.spec.problems import nearest, spelled
from campaign.spec.site import Queue, Site
from campaign.spec.stage import Stage


def directive_value(site: Site, *options: str) -> str | None:
    """What the site's directives last give to one of `options`."""
    spellings = "|".join(option + (r"[=\s]+" if option.startswith("--") else r"\s*") for option in options)
    found = re.findall(rf"(?:^|\s)(?:{spellings})[\"']?([^\s\"']+)", "\n".join(site.directives))
    return str(found[-1]) if found else None


def directed_queue(site: Site) -> str | None:
    """A known queue that the site's directives ask for, as in `-q debug`."""
    name = directive_value(site, "-q", "--qos") or directive_value(site, "-p", "--partition")
    return name if name in site.queues else None


def _bands(queue: Queue) -> list[tuple[int, int | None, float | None]]:
    """The least nodes, most nodes and longest walltime of each size of job."""
    if not queue.tiers:
        return [(queue.min_nodes, queue.max_nodes, queue.max_walltime)]
    bands: list[tuple[int, int | None, float | None]] = []
    least = queue.min_nodes
    for tier in queue.tiers:
        most = min(tier.max_nodes, queue.max_nodes or tier.max_nodes)
        if least <= most:
            bands.append((least, most, min(tier.max_walltime, queue.max_walltime or tier.max_walltime)))
            least = most + 1
    return bands


def takes(queue: Queue, nodes: int, walltime: float) -> bool:
    return walltime >= queue.min_walltime and any(
        least <= nodes <= (most or nodes) and walltime <= (longest or walltime)
        for least, most, longest in _bands(queue)
    )


def most_nodes(queue: Queue, nodes: int, walltime: float) -> int | None:
    """How far a job that the queue takes can grow and still be taken."""
    for _, most, longest in _bands(queue):
        if most is None:
            return None
        if most >= nodes:
            if longest and walltime > longest:
                break
            nodes = most
    return nodes


def describe_queue(queue: Queue) -> str:
    shortest = f"from {format_duration(queue.min_walltime)} " if queue.min_walltime else ""
    return "; ".join(
        (f"{least}-{most} nodes" if most else f"{least} or more nodes")
        + f", {shortest}up to {format_duration(longest) if longest else 'any length'}"
        for least, most, longest in _bands(queue)
    )


def fitting_queues(stage: Stage) -> list[str]:
    nodes = stage.nodes + stage.spares
    return [name for name, queue in stage.site.queues.items() if takes(queue, nodes, stage.walltime)]


def _is_reservation(site: Site, queue: str | None) -> bool:
    pattern = site.scheduler_plugin.reservation_pattern
    return bool(pattern and queue and re.fullmatch(pattern, queue))


def choose_queue(stage: Stage) -> tuple[str | None, Queue]:
    """The queue that the stage names, or else the first that takes it, with its limits."""
    site = stage.site
    named = stage.queue or site.queue or directed_queue(site)
    if not site.queues or _is_reservation(site, named):
        return named, Queue()
    fitting = fitting_queues(stage)
    if named is None:
        chosen = next((name for name in fitting if site.queues[name].automatic), None)
    else:
        chosen = spelled(named, site.queues)
    if chosen in fitting:
        return chosen, site.queues[chosen]
    raise BadInput(_refusal(stage, named, chosen, fitting))


def _refusal(stage: Stage, named: str | None, known: str | None, fitting: list[str]) -> str:
    site = stage.site
    total = stage.nodes + stage.spares
    request = "1 node" if total == 1 else f"{total} nodes"
    request += f" ({stage.nodes} + {stage.spares} spare)" if stage.spares else ""
    request += f" for {format_duration(stage.walltime)}"
    if named and not known:
        close = nearest(named, site.queues)
        headline = f"{site.name} has no queue {named}; "
        headline += f"did you mean {close}?" if close else "if it is new, add it under site.queues"
    else:
        headline = f"{site.name}'s queue {known} does not take" if known else f"no queue on {site.name} takes"
        headline += f" {request}"
        headline += f"; set `queue` to {' or '.join(fitting)}" if fitting else ""
    return "\n".join([headline, *(f"  {name}: {describe_queue(q)}" for name, q in site.queues.items())])
