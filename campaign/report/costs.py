"""What a campaign has spent, what the rest will cost, and how long its jobs wait: the money in `status`."""

from collections.abc import Iterator, Mapping, Sequence

from campaign.base import clock
from campaign.base.disk import Record
from campaign.base.durations import format_duration
from campaign.chain.budget import caps_of, describe_shortfall
from campaign.chain.job_status import JobStates
from campaign.chain.usage import JobUsage, campaign_usage, node_hours
from campaign.journal.progress_file import read_progress
from campaign.journal.state import State
from campaign.policy.budget import exhausted_cap, format_node_hours, grant, job_sizes
from campaign.report.disk_forecast import disk_forecasts
from campaign.spec.stage import Plan


def add_costs(status: Record, state: State, jobs: JobStates) -> None:
    """Add the fields and warnings to what `status.describe` has made."""
    now, stages = clock.now(), status["stages"]
    usages = campaign_usage(state, jobs, now)
    by_owner: dict[str, list[JobUsage]] = {name: [] for name in stages}
    for usage in usages:  # a run per checkpoint also counts for the stage that stands for it
        for owner in {usage.charge.stage, usage.charge.stage.partition("@")[0]}:
            by_owner.setdefault(owner, []).append(usage)
    for name, stage in stages.items():
        budget = None if "@" in name else state.plans.stages[name].stage.budget.node_hours
        stage["node_hours"] = {
            "spent": node_hours([each.charge for each in by_owner[name]]),
            "budget": budget,
        }
        stage["node_hours_to_finish"] = _cost_to_finish(state, name, stage)
        stage["job_times"] = _job_times(state, name, stage["jobs"], by_owner[name], jobs, now)
    spent = node_hours([usage.charge for usage in usages])
    rest = {name: stage["node_hours_to_finish"] for name, stage in stages.items()}
    status["node_hours"] = {"spent": spent, "budget": state.plans.budget.node_hours}
    status["to_finish"] = {
        "node_hours": sum(filter(None, rest.values())),
        "unknown": [name for name, cost in rest.items() if cost is None],
    }
    status["disks"] = disk_forecasts(state, stages)
    status["warnings"] += _warnings(status)


def _cost_to_finish(state: State, name: str, shown: Record) -> float | None:
    """Its remaining steps at its latest rate. None until it has told both its rate and its last step."""
    if shown["state"] == "done" or shown.get("passed_over") or state.plans.stages[name].stage.sweep:
        return 0.0
    version = state.plans.stages[name]
    attempts = state.history.attempts(version)
    progress = read_progress(state.run.progress_file(name), attempts[-1].number) if attempts else None
    if not (progress and progress.rate and shown["total_steps"] and shown["step"] is not None):
        return None
    saved = (shown["checkpoint"] or {}).get("step", 0)
    steps = max(0, shown["total_steps"] - (shown["step"] if shown["state"] == "running" else saved))
    return float(steps / progress.rate * (version.stage.nodes + version.stage.spares) / 3600)


def _job_times(
    state: State, name: str, shown: Sequence[Record], usages: Sequence[JobUsage], jobs: JobStates, now: float
) -> dict[str, Record]:
    """By job id. `queued_s` runs from the submission, so a successor's includes its predecessor's run."""
    numbers = {slot.job: slot.number for slot in state.slots(name)}
    by_slot = {usage.charge.slot: usage for usage in usages if usage.charge.stage == name}
    times = {}
    for job in shown:
        number, is_queued = numbers.get(job["id"], 0), job["state"] == "queued"
        usage, info = by_slot.get(number), jobs.get((name, number))
        waited = None
        if usage and usage.submitted and (until := now if is_queued else usage.started):
            waited = max(0, until - usage.submitted)
        times[job["id"]] = {
            "queued_s": waited,
            "expected_start": info.expected_start if info and is_queued else None,
            "node_hours": node_hours([usage.charge]) if usage else 0.0,
        }
    return times


def _warnings(status: Record) -> Iterator[str]:
    """They hold no figure that moves, since an attached `run` prints each new text."""
    stages: Mapping[str, Record] = status["stages"]
    for name, stage in stages.items():
        if stage["state"] != "stopped" and _will_run_out(stage["node_hours"], stage["node_hours_to_finish"]):
            yield f"At this rate the budget of {name} runs out before its last step."
    if status["state"] != "stopped" and _will_run_out(
        status["node_hours"], status["to_finish"]["node_hours"]
    ):
        yield "At this rate the campaign's budget runs out before the end."
    for disk in status["disks"]:
        if disk["full_before_end"]:
            yield (
                f"At this rate the disk of {disk['path']} is full before the end: free some space, or prune "
                "with checkpoints.keep."
            )


def _will_run_out(node_hours: Record, rest: float | None) -> bool:
    return bool(node_hours["budget"] and rest and node_hours["spent"] + rest > node_hours["budget"])


def budget_refusals(plan: Plan) -> list[str]:
    """For each stage that the budgets cannot give even one job, why."""
    caps = caps_of(plan.budget, list(plan.stages.values()))
    sizes = [job_sizes(stage, caps) for stage in plan.running.values()] if caps else []
    return [describe_shortfall(cap, each, 0) for each in sizes if (cap := exhausted_cap(each, caps, ()))]


def budget_warnings(plan: Plan) -> Iterator[str]:
    yield from budget_refusals(plan)
    caps = caps_of(plan.budget, list(plan.stages.values()))
    for name, stage in plan.running.items() if caps else ():
        sizes = job_sizes(stage, caps)
        least = min((cap.node_seconds for cap in caps if cap.covers(name)), default=None)
        if least and least < sizes.nodes * sizes.full and (first := grant(sizes, caps, (), {})):
            yield (
                f"{name}: a budget of {format_node_hours(least / 3600)} node-hours covers no full job, so "
                f"its job is cut from {format_duration(stage.walltime)} to {format_duration(first.walltime)}"
            )
