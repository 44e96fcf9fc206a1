"""Everything that the report says, as plain JSON. The page is drawn from this alone."""

import logging
import math
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import campaign
from campaign.artifacts.lineage import lineage
from campaign.base.diagnosis import Cause
from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.chain.job_status import JobStates
from campaign.journal.catalog import entries
from campaign.journal.history import AttemptRecord
from campaign.journal.state import State
from campaign.report.goodput import PARTS, JobAccount, account
from campaign.report.hosts import describe_hosts
from campaign.report.job_times import CLEAN_ENDINGS, ChainJob, JournalDetails, read_chain, read_details
from campaign.report.phases import AttemptTimes
from campaign.report.stage_metrics import read_metrics
from campaign.report.status import ask_scheduler, describe, describe_attempt

HOUR = 3_600_000  # in milliseconds
INCIDENTS = ("crash", "swap", "rollback")


log = logging.getLogger(__name__)


def summarize(state: State) -> Record:
    queue = ask_scheduler(state)
    status, details, now = describe(state, queue), read_details(state), time.time()
    stages = {
        name: _stage(state, name, status["stages"].get(name, {}), details[name], queue, now)
        for name in dict.fromkeys([*state.plans.stages, *state.plans.last_generations])
        if name in state.plans.stages or state.history.stage(name).attempts
    }
    incidents = Counter(incident["kind"] for stage in stages.values() for incident in stage["incidents"])
    return {
        "name": status["name"],
        "state": status["state"],
        "time": now,
        "version": campaign.__version__,
        "attention": status["attention"],
        "warnings": status["warnings"],
        "account": _added(stage["account"] for stage in stages.values()),
        "incidents": {kind: incidents[kind] for kind in INCIDENTS},
        "stages": stages,
        "artifacts": _artifacts(state),
        **describe_hosts(state),
    }


def _account(parts: dict[str, int], queue_wait: float) -> Record:
    total = sum(parts.values())
    return {
        "node_ms": {**parts, "total": total},
        "node_hours": {part: amount / HOUR for part, amount in {**parts, "total": total}.items()},
        "goodput": parts["useful"] / total if total else None,
        "queue_wait_s": round(queue_wait, 3),
    }


def _added(accounts: Iterable[Record]) -> Record:
    accounts = list(accounts)
    parts = {str(part): sum(each["node_ms"][part] for each in accounts) for part in PARTS}
    return _account(parts, sum(each["queue_wait_s"] for each in accounts))


def _stage(
    state: State, name: str, status: Record, seen: JournalDetails, queue: JobStates, now: float
) -> Record:
    version = state.plans.of_generation(name, state.plans.last_generations[name])
    stage, chain = version.stage, read_chain(state, name, seen, queue, now)
    result = account([each.job for each in chain.jobs])
    jobs = [_job(*pair) for pair in zip(chain.jobs, result.jobs, strict=True)]
    times_by_number = {times.number: times for each in chain.jobs for times in each.job.attempts}
    metrics = read_metrics(state.run, name, state.history.attempts(version), result.kept)
    attempts = [
        _attempt(attempt, times_by_number[attempt.number], result.kept[attempt.number])
        | metrics.by_attempt.get(attempt.number, {"curve": None, "metrics": {}})
        for attempt in state.history.stage(name).attempts
    ]
    command = stage.command if isinstance(stage.command, str | None) else shlex.join(stage.command)
    rollbacks = list(_rollbacks(state, name))
    template = name.partition("@")[0]
    return {
        "state": status.get("state", "removed"),
        "reason": status.get("reason", ""),
        "step": status.get("step"),
        "total_steps": status.get("total_steps"),
        "generation": version.generation,
        "runs": f"recipe {stage.recipe}" if stage.recipe else stage.function or command,
        "site": stage.site.name,
        "nodes": stage.nodes,
        "spares": stage.spares,
        "parents": sorted(stage.parents),
        "run_of": template if template != name and template in state.plans.stages else None,
        "family": _family(name, version.like),
        "metrics": metrics.by_name,
        "account": _added(job["account"] for job in jobs),
        "jobs": jobs,
        "attempts": attempts,
        "incidents": [*_failures(attempts, {each["attempt"] for each in rollbacks}), *rollbacks],
    }


def _family(name: str, like: tuple[str, ...]) -> str:
    """Variants go by their sweep, and branches by the stage that they are like. `@every` runs stand alone."""
    original = like[0] if like else name
    return name if original.rpartition("@")[2].isdecimal() else original.partition("@")[0]


def _job(each: ChainJob, result: JobAccount) -> Record:
    job = each.job
    return {
        "link": each.slot,
        "id": each.id,
        "state": each.state,
        "reason": each.reason,
        "nodes": job.nodes,
        "submitted": job.submitted,
        "started": job.started,
        "ended": None if job.started is None else job.ended,
        "queued": result.queued and [moment / 1000 for moment in result.queued],
        "spans": [[span.start / 1000, span.end / 1000, span.part] for span in result.spans],
        "account": _account({part: result.parts[part] for part in PARTS}, result.queue_wait / 1000),
    }


def _attempt(attempt: AttemptRecord, times: AttemptTimes, kept: float) -> Record:
    logged = (int(point.step) for point in times.logged[-1:] if point.step)
    return describe_attempt(attempt, times.ending != "running") | {
        "generation": attempt.generation,
        "last_seen": times.ended,
        "step": next(logged, None) if attempt.step is None else attempt.step,
        "kept_to": int(kept) if math.isfinite(kept) else None,
        "spares": list(attempt.spares),
        "cause": attempt.cause,
        "evidence": list(attempt.evidence),
        "decision": attempt.decision,
    }


def _failures(attempts: list[Record], rolled_back: set[int]) -> Iterator[Record]:
    """A job that the scheduler ends is no crash, unless a node's failure was why."""
    for attempt in attempts:
        where = {key: attempt[key] for key in ("generation", "step", "reason")}
        where |= {"time": attempt["last_seen"], "attempt": attempt["number"], "hosts": attempt["blame"]}
        failed = attempt["cause"] not in CLEAN_ENDINGS or attempt["scope"] == "hardware"
        if failed and not (attempt["cause"] == Cause.DIVERGED and attempt["number"] in rolled_back):
            yield {"kind": "crash", **where}
        if attempt["action"] == "swap":
            yield {"kind": "swap", **where, "reason": attempt["decision"]}


def _rollbacks(state: State, name: str) -> Iterator[Record]:
    for number, generation in state.history.stage(name).generations.items():
        for rollback in generation.rollbacks:
            told = {key: getattr(rollback.event, key) for key in ("time", "step", "to_step", "reason")}
            yield {"kind": "rollback", "generation": number, "attempt": rollback.attempt, **told}


def _artifacts(state: State) -> list[Record]:
    """Outputs and all that they descend from, parents first. `ref` is None for what is not an output here."""
    found: dict[str, Record] = {}
    for entry in entries(state):
        try:
            manifest = entry.manifest() if entry.output else None
            line = lineage(manifest) if manifest else []
        except (CampaignError, KeyError) as error:  # `campaign artifacts verify` tells the user
            log.debug("Leaving %s out of the report: %r", entry.reference, error)
            continue
        for made in line:
            found.setdefault(made["key"], {"ref": None, "bytes": None, **made})
        if manifest:
            size = sum(file.get("size", 0) for file in manifest.get("files", {}).values())
            found[line[0]["key"]] |= {"ref": entry.reference, "bytes": size}
    return sorted(found.values(), key=lambda made: made["created"])
