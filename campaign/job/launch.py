"""`campaign launch`: the retry loop inside an allocation, with no campaign file and no chain."""

import contextlib
import itertools
import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from campaign.base import clock
from campaign.base.errors import BadInput, CampaignError
from campaign.base.job_log import JobLog, logging_to
from campaign.base.storage import OutageWaiter, StorageUnavailable, waiting_with
from campaign.chain.stage_run import StageRun
from campaign.job.allocation_watcher import AllocationWatcher
from campaign.job.exit_conditions import ExitConditions
from campaign.job.lease_holder import LeaseHolder
from campaign.job.node_checks import NodeChecks
from campaign.job.outages import OutageLimit
from campaign.job.retry_loop import RetryLoop
from campaign.job.stuck_watcher import StuckWatcher
from campaign.job.tracking.trackers import Trackers
from campaign.journal.commands import append_command
from campaign.journal.layout import RunDir
from campaign.journal.lease import newest_lease
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.policy.job_exit import OWN_FAILURE_CODE
from campaign.policy.recovery import Decision
from campaign.spec.site import Site
from campaign.spec.site_warnings import site_warnings
from campaign.spec.stage import Checkpoints, Limits, Stage, WatchdogSettings
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.launching import Machine
from campaign_providers.clients import scheduler_client, scheduler_of_this_job
from campaign_providers.jobs import Allocation

log = logging.getLogger(__name__)

NAME = "launch"
NO_DEADLINE_SECONDS = 10 * 365 * 86400


@dataclass(frozen=True)
class LaunchOptions:
    """None leaves a size to be worked out."""

    ranks: int | None = None
    per_node: int | None = None
    nodes: int | None = None
    spares: int | None = None
    hosts: Sequence[str] | None = None
    cpu_bind: str | None = None
    launcher_args: tuple[str, ...] = ()
    timeout: float | None = None
    auto_retry: bool = False
    retries: int | None = 0  # None for as many as make progress
    restart: Literal["cold", "warm"] = "cold"
    preload: tuple[str, ...] = ()
    mpi: bool | None = None
    pack: bool = False
    adapter: str = "auto"
    site: str | None = None
    directory: Path | None = None


def shape(options: LaunchOptions, available: int | None, usual_per_node: int) -> tuple[int, int, int]:
    """Nodes that train, ranks on each, and spares. A laptop has as many nodes `available` as are wanted."""
    ranks, per_node, nodes = options.ranks, options.per_node, options.nodes
    if 0 in (ranks, per_node, nodes):
        raise BadInput("-n, -ppn and --nhosts have to be at least 1")
    most = 1 if available is None else available - (options.spares or 0)
    if nodes is None and ranks:
        if per_node or (usual_per_node > 1 and ranks % usual_per_node == 0):
            nodes = -(-ranks // (per_node or usual_per_node))
        else:
            nodes = max((count for count in range(1, most + 1) if ranks % count == 0), default=1)
    nodes = nodes or max(most, 1)
    per_node = per_node or (max(1, ranks // nodes) if ranks else usual_per_node)
    if ranks and ranks != nodes * per_node:
        raise BadInput(f"{ranks} ranks are not {nodes} nodes of {per_node} ranks each")
    spares = options.spares if options.spares is not None else max(0, (available or nodes) - nodes)
    if available is not None and nodes + spares > available:
        raise BadInput(
            f"{nodes} nodes and {spares} spares are more than the {available} hosts that there are"
        )
    return nodes, per_node, spares if options.auto_retry else 0


def without_a_chain(decision: Decision, failures: int, retries: int | None) -> Decision:
    """No successor brings fresh hosts, so a bad host that no spare replaces is tried again."""
    if decision.action == "handover" and not decision.exclude:
        return Decision("stop", "`launch` does not outlive its allocation")
    if decision.action == "handover":
        decision = Decision("relaunch", "no spare is free", strike=decision.exclude, delay=1)
    if decision.action != "stop" and retries is not None and failures > retries:
        return replace(decision, action="stop", reason="no retry is left", fall_back=False)
    return decision


def _find_site(name: str | None) -> tuple[Site, Allocation | None]:
    from campaign.spec.sites import resolve_site

    site = resolve_site(name or scheduler_of_this_job(), Path.cwd())
    if site.is_local and not site.scheduler_plugin.job_variable:
        return site, None
    allocation = scheduler_client(site.scheduler, Path()).allocation()
    if allocation is None and not site.is_local:
        raise BadInput(f"`launch` on {site.name} runs inside a job; outside one, use `campaign run`")
    return site, allocation


def _stage(
    command: Sequence[str], options: LaunchOptions, site: Site, available: int | None, walltime: float
) -> Stage:
    from campaign.spec.build import site_heartbeat_limit

    nodes, per_node, spares = shape(options, available, site.ranks_per_node)
    if options.launcher_args and site.launcher_plugin.virtual_nodes:
        raise BadInput(f"unknown flags: {' '.join(options.launcher_args)}")
    changes: dict[str, object] = {
        "cpu_bind": options.cpu_bind or site.cpu_bind,
        "launcher_args": site.launcher_args + options.launcher_args,
    }
    if options.cpu_bind:  # it is for this layout, and not the site's
        changes |= {"ranks_per_node": per_node}
    limit = (options.retries or 0) + 2  # never reached before the count of retries is
    timeout = options.timeout
    return Stage(
        name=NAME,
        site=site.model_copy(update=changes),
        command=command[0]
        if len(command) == 1 and " " in command[0] and not os.access(command[0], os.F_OK)
        else tuple(command),
        env={name: value for name, value in site.env.items() if name not in os.environ},
        nodes=nodes,
        spares=spares,
        ranks_per_node=per_node,
        walltime=walltime,
        restart=options.restart,
        preload=options.preload,
        mpi=options.mpi,
        pack=options.pack,
        adapter=options.adapter,
        checkpoints=Checkpoints(ordered=options.directory is not None),  # or no later job would find them
        watchdog=WatchdogSettings(step=timeout, idle=timeout, node=site_heartbeat_limit(site)),
        limits=Limits() if options.auto_retry else Limits(repeats=limit, attempts=limit),
    )


def _declare(stage: Stage, directory: Path) -> State:
    """A directory that is used again resumes from its checkpoints, unless its command had finished."""
    state = State(RunDir.create(directory, NAME), writer=NAME)
    generation = max([state.plans.highest_generation(NAME), 1, *state.run.generations_with_folders(NAME)])
    if state.run.has_outputs(NAME, generation):
        generation += 1
    here = str(Path.cwd())
    state.write_plan(
        {NAME: StageVersion(stage=stage, origin="launch", generation=generation, folder=here, workdir=here)},
        mends=bool(state.plans.lost),
    )
    append_command(state.run.commands, "continue", None)
    state.refresh()
    return state


def launch_command(command: Sequence[str], options: LaunchOptions) -> int:
    site, allocation = _find_site(options.site)
    pool = options.hosts or (allocation.hosts if allocation else None)
    deadline = (allocation and allocation.deadline) or clock.now() + NO_DEADLINE_SECONDS
    stage = _stage(command, options, site, (pool and len(pool)) or None, max(1, deadline - clock.now()))
    count = stage.nodes + stage.spares
    hosts = list(pool)[:count] if pool else [f"node{number + 1}" for number in range(count)]
    job = allocation.job if allocation else str(os.getpid())
    state = _declare(
        stage,
        options.directory
        or Path("logs", f"campaign-{job.partition('.')[0]}-{time.strftime('%Y%m%d-%H%M%S')}"),
    )
    signalled, received = threading.Event(), list[int]()

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        signalled.set()

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup, and then for the ranks too
        signal.signal(signal.SIGHUP, on_signal)
    last = newest_lease(state.run.leases(NAME))
    number = (last.slot or 0) + 1
    run = StageRun(state, state.plans.stages[NAME], number, job)
    job_log = JobLog(state.run.log(NAME, number), echo=True)
    scheduler = scheduler_client(site.scheduler, state.run.local_jobs)
    failures = itertools.count(1)

    def amend(decision: Decision) -> Decision:
        return without_a_chain(decision, next(failures), options.retries)

    def scheduler_answers() -> bool:
        return not site.scheduler_plugin.starts_ranks or scheduler.status([job])[job].state != "unknown"

    lease = last.take_next(number, job)
    agents = AgentPool(Machine.of(hosts, site, stage.nodes), lease.folder / "agents", stage.watchdog.node)
    holder = LeaseHolder(lease, agents.confirm_lease)
    ends: AllocationWatcher | float = deadline
    if allocation:
        ends = AllocationWatcher(
            scheduler, allocation, deadline - stage.walltime, stage.walltime, lambda: agents.signals
        )
    conditions = ExitConditions(ends, signalled, lambda: holder.superseded, forwards_signals=True)
    nodes = NodeChecks(agents, scheduler_answers)
    loop = RetryLoop(run, holder, conditions, nodes, job_log, amend=amend, steps_are_progress=True)
    limit = OutageLimit(signalled, can_hand_over=lambda: True, tell_user=log.error)
    watcher = StuckWatcher(on_stuck=lambda reason: None, give_up=lambda: os._exit(OWN_FAILURE_CODE))
    with logging_to(job_log), waiting_with(OutageWaiter(limit.keep_waiting)), watcher:
        for warning in site_warnings(stage):
            log.warning("Note that %s.", warning)
        trackers = Trackers(run, holder.is_superseded)
        try:
            with contextlib.closing(agents), holder:
                leaving = loop.run(fence_first=not last.released)
            if loop.ranks_are_gone:
                holder.lease.release()
        except StorageUnavailable as error:
            raise CampaignError(str(error)) from None
        finally:
            trackers.close()
        if leaving.kind == "done":
            return 0
        log.info(f"{leaving.reason} For the evidence: campaign explain {NAME} --dir {state.run.path}")
    return 128 + received[0] if received else loop.last_exit_code or 1
