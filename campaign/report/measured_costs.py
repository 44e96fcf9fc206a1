"""What a stage's run has shown of its costs and its trainer, for the forecast."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from campaign.base import clock
from campaign.forecast.request import Measured
from campaign.journal.curves import Point
from campaign.journal.history import AttemptRecord
from campaign.journal.state import State
from campaign.policy.interval import COVERED_SHARE, covered_share
from campaign.policy.save_cost import infer_save_cost
from campaign.report.goodput import account
from campaign.report.job_times import Chain, read_chain, read_details
from campaign.report.phases import AttemptPhases
from campaign.spec.stage import Stage


def measure_stages(state: State, stages: Sequence[Stage]) -> dict[str, Measured]:
    """By name, for those that have trained in this run. It asks no scheduler."""
    details, found = read_details(state), {}
    for stage in stages:
        ran = {
            attempt: state.version_in(attempt.revision, stage.name).stage
            for attempt in state.history.stage(stage.name).attempts
        }
        attempts = [attempt for attempt, then in ran.items() if _is_same_work(then, stage)]
        chain = read_chain(state, stage.name, details[stage.name], {}, clock.now())
        trained = [each for each in attempts if each.progressed or chain.curves[each.number].last_time]
        if trained:
            last = trained[-1]
            alike = {each.number: each for each in attempts if ran[each].nodes == ran[last].nodes}
            samples = defaultdict(list)
            for name, seconds in itertools.chain(_of_attempts(chain, alike), _of_jobs(chain, alike)):
                samples[name].append(max(0, seconds))
            costs = {name: statistics.median(each) for name, each in samples.items()}
            if "queue_wait" in samples:
                costs["queue_wait"] = statistics.mean(samples["queue_wait"])
            if not math.isclose(covered := covered_share(attempts), COVERED_SHARE):
                costs["covered"] = covered
            found[stage.name] = Measured(ran[last], costs, last.can)
    return found


def _is_same_work(then: Stage, now: Stage) -> bool:
    """Profiles share a run directory, and a toy's costs on a laptop say nothing of the real model's."""
    keys = ("command", "function", "arguments")
    return then.site.name == now.site.name and all(getattr(then, key) == getattr(now, key) for key in keys)


def _of_attempts(chain: Chain, attempts: Mapping[int, AttemptRecord]) -> Iterator[tuple[str, float]]:
    for job in chain.jobs:
        ended = None  # the job's attempt before
        for times in job.job.attempts:
            since, ended = times.started if ended is None else ended, times.ended
            if not (attempt := attempts.get(times.number)):
                continue
            timing = AttemptPhases(times).timing if times.logged else None
            if timing and timing.pace > 0:
                yield "step", timing.pace
                yield "restart", times.started - since + timing.startup
            cost = attempt.save_cost
            if cost is None:  # as while it runs
                points = [Point(time, int(step), None, None) for time, step in times.logged]
                cost = infer_save_cost(points, [int(save.step) for save in times.committed])
            if cost is not None:
                yield "save", cost
            if attempt.failure_save_step is not None and attempt.failure_save_seconds is not None:
                yield "failure_save", attempt.failure_save_seconds
            if "save" not in attempt.can:
                for old, new in itertools.pairwise(times.committed):
                    if new.time - old.time > (cost or 0):
                        yield "own_interval", new.time - old.time - max(0, cost or 0)


def _of_jobs(chain: Chain, attempts: Mapping[int, AttemptRecord]) -> Iterator[tuple[str, float]]:
    jobs = [each.job for each in chain.jobs]
    for job, spent in zip(jobs, account(jobs).jobs, strict=True):
        if job.submitted is not None and job.started and job.attempts and job.attempts[0].number in attempts:
            yield "queue_wait", spent.queue_wait / 1000
            yield "job_start", job.attempts[0].started - job.started
