"""What a stage asks of its scheduler, and what the user should know before it does."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from campaign.base.durations import format_duration
from campaign.spec.goals import goal_warnings
from campaign.spec.problems import listing
from campaign.spec.queues import choose_queue, directed_queue, directive_value, fitting_queues, most_nodes
from campaign.spec.site import Queue, Site
from campaign.spec.site_warnings import site_warnings
from campaign.spec.stage import Plan, Stage
from campaign_providers.jobs import JobRequest


def job_request(
    stage: Stage,
    *,
    name: str,
    command: Sequence[str],
    log: Path,
    workdir: Path,
    after: str | None = None,
    exclude: Sequence[str] = (),
    base_env: Mapping[str, str] = {},
) -> JobRequest:
    """One job of the stage's chain. The stage's own `env` is applied later, to its command."""
    site = stage.site
    nodes = stage.nodes + stage.spares
    queue_name, queue = choose_queue(stage)
    directives = list(site.scheduler_plugin.directives(site.directives, site.filesystems))
    if queue.qos and queue_name != directed_queue(site):
        directives.append(f"--qos={queue_name}")
    return JobRequest(
        name=name,
        command=tuple(command),
        nodes=nodes,
        walltime=stage.walltime,
        log=log,
        workdir=workdir,
        after=after,
        exclude=tuple(exclude),
        queue=None if queue.qos else queue_name,
        account=site.account,
        directives=tuple(directives),
        select=site.select,
        setup=_setup(site),
        base_env=dict(base_env),
        env=dict(site.env),
        survive_node_loss=site.survive_node_loss and bool(stage.spares or stage.min_nodes),
        fewest_nodes=stage.min_nodes or stage.nodes,
        max_nodes=most_nodes(queue, nodes, stage.walltime),
        min_walltime=_min_walltime(stage, queue),
    )


def _min_walltime(stage: Stage, queue: Queue) -> float | None:
    """None if jobs are to have their whole walltime, as a stage that is shorter than a default does."""
    least = max(stage.min_walltime or stage.walltime, queue.min_walltime)
    return least if least < stage.walltime else None


def _setup(site: Site) -> tuple[str, ...]:
    return (
        *(f"module use {shlex.quote(path)}" for path in site.module_paths),
        *(f"module load {shlex.join(module.split())}" for module in site.modules),
        *site.setup,
    )


def may_chain(stage: Stage) -> bool:
    """Whether the stage's jobs are allowed to submit others."""
    site = stage.site
    directed = site.queues.get(directed_queue(site) or "")
    return site.chaining and choose_queue(stage)[1].chaining and (directed is None or directed.chaining)


def lacks_account(site: Site, stage: str | None = None) -> str | None:
    """What to tell a user whose site needs an account and has none. `stage` names one with its own site."""
    if not site.needs_account or site.account or directive_value(site, "-A", "--account"):
        return None
    if stage:
        return (
            f"{site.name} needs an account: give the stage `account`, or pass --set {stage}.account=PROJECT"
        )
    return (
        f"{site.name} needs an account: write site: {{name: {site.name}, account: PROJECT}}, "
        "or pass --set site.account=PROJECT"
    )


def missing_paths(stage: Stage) -> dict[str, str]:
    """The stage's path inputs that are not on this machine."""
    return {
        name: source.location
        for name, source in stage.inputs.items()
        if source.kind == "path" and source.location and not os.path.exists(source.location)
    }


def warnings(plan: Plan) -> list[str]:
    """What may go wrong with a valid plan. Stages that share a warning share its line."""
    stages: dict[str, list[str]] = {}
    for stage in plan.running.values():
        for warning in (*_queue_warnings(stage), *_stage_warnings(stage, plan.folder), *site_warnings(stage)):
            stages.setdefault(warning, []).append(stage.name)
    return [f"{listing(names)}: {warning}" for warning, names in stages.items()]


def _queue_warnings(stage: Stage) -> Iterator[str]:
    site = stage.site
    name, queue = choose_queue(stage)
    if not may_chain(stage):
        where = f"the {directed_queue(site) or name} queue of {site.name}" if site.chaining else site.name
        yield (
            f"chaining is forbidden in {where}, so a job will queue neither its successor nor the next "
            "stage; continue with `campaign run`, or `campaign run --repair` from cron"
        )
    elif queue.max_jobs == 1:
        only = fitting_queues(stage) == [name]
        yield (
            (f"{stage.nodes + stage.spares} nodes fit only {name}, which" if only else f"the queue {name}")
            + " allows one job per user and so may leave no room for a successor; "
            "keep the chain going with `campaign run --repair` from cron"
        )
    if queue.max_jobs and stage.ahead >= queue.max_jobs:
        yield f"`ahead` is {stage.ahead}, but {name} allows a user only {queue.max_jobs} in all"
    if not site.is_local and stage.walltime < 60:
        yield f"the walltime is only {format_duration(stage.walltime)}; a bare number counts seconds"
    if site.devices_per_node and directive_value(site, "-C", "--constraint") == "cpu":
        yield (
            f"it asks for CPU nodes, which fail the check for {site.devices_per_node} devices; give it a "
            "site for those nodes, or site: {devices_per_node: 0}"
        )
    if stage.spares and not site.survive_node_loss:
        yield "survive_node_loss is off, so a node that dies ends the job in spite of its spares"


def grace_problem(stage: Stage) -> str | None:
    """Why `check` refuses the stage's `grace`. `run` only warns, as such files have run before."""
    if stage.grace is None or stage.grace_fits:
        return None
    return (
        f"a grace of {format_duration(stage.grace)} leaves less than a fifth of the walltime of "
        f"{format_duration(stage.walltime)} for training; shorten it, or lengthen the walltime"
    )


def _stage_warnings(stage: Stage, folder: Path) -> Iterator[str]:
    if problem := grace_problem(stage):
        yield f"{problem}. Until then the trainer is asked to save halfway through each job"
    elif stage.min_walltime and not stage.model_copy(update={"walltime": stage.min_walltime}).grace_fits:
        yield "its grace does not fit its min_walltime, so a job that short is asked to save halfway through"
    yield from goal_warnings(stage)
    for name, path in missing_paths(stage).items():
        yield f"the input {name} does not exist on this machine: {path}"
    if stage.function and not stage.recipe:
        from campaign.spec.functions import find_source  # jobs import this module and never need that one

        module = stage.function.partition(":")[0]
        if find_source(module, folder, {**stage.site.env, **stage.env}) is None:
            yield f"the module {module} is not found on this machine, so its arguments are not checked"
