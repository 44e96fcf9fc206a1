"""What the next attempt is to run, and with which variables."""

from collections.abc import Mapping
from pathlib import Path

from campaign.chain import environment
from campaign.checkpoints.layouts import FoundCheckpoint
from campaign.job.context import Post
from campaign.job.outputs import staged_outputs
from campaign.policy.watchdog import Watchdog
from campaign.supervisor.attempt import AttemptSpec


def assign(
    post: Post,
    hosts: tuple[str, ...],
    inputs: Mapping[str, Path],
    resume: FoundCheckpoint | None,
    extra: Mapping[str, str],
) -> AttemptSpec:
    state, declared = post.state, post.declared
    stage, earlier = declared.stage, state.attempts(declared)
    number = len(state.history.stages[stage.name].attempts) + 1
    env = {
        **environment.standing_environment(state, declared),
        **environment.path_variables(inputs, staged_outputs(stage, post.lease)),
        **extra,
        "CAMPAIGN_JOB": post.job,
        "CAMPAIGN_ATTEMPT": str(number),
        "CAMPAIGN_CHECKPOINTS": str(state.checkpoint_folder(declared)),
        "CAMPAIGN_RESUME": str(resume.path) if resume else "",
        "CAMPAIGN_STAGING": str(post.lease.staging),
        "CAMPAIGN_DEADLINE": str(int(post.deadline)),
        "CAMPAIGN_CHECKPOINT_SECONDS": f"{post.checkpoint_interval():.10g}",
        "CAMPAIGN_INTERVAL_FILE": str(post.lease.folder / "interval"),
        "CAMPAIGN_RUN_ID": state.run_id(declared),
    }
    drilled = state.generation(declared).drilled
    return AttemptSpec(
        number=number,
        stage=stage,
        hosts=hosts,
        argv=environment.command_line(stage),
        env=env,
        cwd=environment.workdir(state, declared),
        folder=post.lease.folder,
        next_lease=post.lease.next_path,
        watchdog=Watchdog.after(earlier, stage.watchdog, is_recipe=bool(stage.recipe)),
        faults=[(index, fault) for index, fault in enumerate(stage.drill) if index not in drilled],
        drilled=list(drilled.values()),
    )
