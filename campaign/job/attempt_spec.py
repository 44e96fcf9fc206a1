"""What the next attempt is to run, and with which variables."""

from collections.abc import Collection, Mapping
from pathlib import Path

from campaign.base import clock
from campaign.chain import environment
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.job.mirror_offer import lacks_memory_for_mirror
from campaign.job.outputs import prepare_outputs
from campaign.job.trainer_settings import trainer_variables
from campaign.journal.lease import Lease
from campaign.node.trainer.protocol import MirrorSettings
from campaign.policy.interval import advised_interval
from campaign.policy.watchdog import Watchdog
from campaign.supervisor.attempt import AttemptSpec

INTERVAL_FILE = "interval"  # in the lease's folder; adapters and our own checkpointer read it
DEADLINE_FILE = "deadline"  # beside it, once the deadline has moved


def attempt_spec(
    run: StageRun,
    lease: Lease,
    hosts: tuple[str, ...],
    inputs: Mapping[str, Path],
    resume: FoundCheckpoint | None,
    deadline: float,
    mirror_since: int | None,
) -> AttemptSpec:
    stage, drilled = run.stage, run.generation.drilled
    number = max((attempt.number for attempt in run.state.history.stage(run.name).attempts), default=0) + 1
    mirror = MirrorSettings(
        attempt=number,
        since=mirror_since or number,
        checkpoint=resume.step if resume else 0,
        suspect=min(run.generation.suspect_hosts.intersection(hosts), default=None),
        may_exhaust_memory=lacks_memory_for_mirror(run),
    )
    env = {
        **environment.stage_environment(run.dir, run.version),
        **environment.path_variables(inputs, prepare_outputs(run, lease)),
        "CAMPAIGN_DEADLINE": str(int(deadline)),
        **trainer_variables(run, lease.folder, inputs, resume, mirror),
        "CAMPAIGN_JOB": run.job or "",
        "CAMPAIGN_ATTEMPT": str(number),
        "CAMPAIGN_CHECKPOINTS": str(run.checkpoint_folder),
        "CAMPAIGN_RESUME": str(resume.copy_of or resume.path) if resume else "",
        "CAMPAIGN_STAGING": str(lease.staging),
        "CAMPAIGN_CHECKPOINT_SECONDS": f"{checkpoint_interval(run):.10g}",
        "CAMPAIGN_INTERVAL_FILE": str(lease.folder / INTERVAL_FILE),
        "CAMPAIGN_DEADLINE_FILE": str(lease.folder / DEADLINE_FILE),
        "CAMPAIGN_RUN_ID": tracker_id(run),
    }
    return AttemptSpec(
        number=number,
        stage=stage,
        hosts=hosts,
        argv=environment.command_line(stage),
        env=env,
        cwd=environment.workdir(run.dir, run.version),
        folder=lease.folder,
        next_lease=lease.next_path,
        watchdog=Watchdog.after(run.attempts, stage.watchdog),
        faults=[(index, fault) for index, fault in enumerate(stage.drill) if index not in drilled],
        drilled=list(drilled.values()),
    )


def last_imported(run: StageRun) -> tuple[str, ...]:
    """The framework's modules in the last attempt that got as far as training, of this version and source."""
    alike = (old for old in reversed(run.attempts) if old.revision == run.version.revision)
    return next((old.imported for old in alike if old.trainer), ())


def tracker_id(run: StageRun) -> str:
    """The same across restarts, so that a tracker sees one run, and new after a rollback."""
    return (
        f"{run.dir.id}-{run.name.replace('@', '-')}-{run.version.generation}-{len(run.generation.rollbacks)}"
    )


def checkpoint_interval(run: StageRun, save_seconds: float | None = None, can: Collection[str] = ()) -> float:
    """From the failures of the whole campaign, and the cost of a save now or in the latest attempt."""
    costs = (attempt.save_cost for attempt in reversed(run.attempts))
    cost = next((cost for cost in (save_seconds, *costs) if cost is not None), None)
    attempts = [attempt for stage in run.state.history.stages.values() for attempt in stage.attempts]
    attempts.sort(key=lambda attempt: attempt.started)
    return advised_interval(run.stage, attempts, cost, clock.now(), can=can)
