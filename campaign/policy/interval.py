"""How often to save: Young and Daly's optimum, for a failure rate that is learned as the campaign runs."""

import math
from collections import deque
from collections.abc import Collection, Sequence

from campaign.base.diagnosis import Cause
from campaign.journal.history import AttemptRecord
from campaign.policy.mirror_interval import MIRROR_SECONDS, snapshot_interval
from campaign.policy.watchdog import UNRELATED_AFTER
from campaign.spec.stage import Stage

ASSUMED_SAVE_SECONDS = 10
ASSUMED_NODE_MTBF = 3 * 365 * 86400
SAVES_A_JOB = 4  # at least; a divergence, or a job that ends without warning, still needs a periodic save

COVERED_SHARE = 0.95  # of the failures that spare the head node: a failure save or a mirror keeps their work
PRIOR_TRIES, LATEST_TRIES = 10, 40  # that share weighs as much as so many failure saves, beside the latest


PRIOR_FAILURES = 2  # the prior weighs as much as this many observed failures
MEMORY = 0.8  # each failure scales the weight of everything before it by this
STREAK = 3  # failures; so many in quick succession overrule a calm past, and the prior with it
STREAK_DOUBT = 12  # the past then counts for at most this many times their running time


class FailureRate:
    """Failures over node-seconds of running, both fading with each new failure."""

    def __init__(self, prior_node_mtbf: float | None) -> None:
        self._failures: float = PRIOR_FAILURES
        self._exposure = PRIOR_FAILURES * (prior_node_mtbf or ASSUMED_NODE_MTBF)
        self._calm = 0.0  # node-seconds since the last failure
        self._gaps: deque[float] = deque(maxlen=STREAK)
        self._last_in_job: dict[str, AttemptRecord] = {}

    def observe(self, attempt: AttemptRecord, seconds: float) -> None:
        """Take the next attempt, which has run for `seconds`."""
        self._calm += max(0, seconds) * len(attempt.hosts)
        before, self._last_in_job[attempt.job] = self._last_in_job.get(attempt.job), attempt
        if not _is_machine_failure(attempt) or (before and _is_loop(before, attempt, seconds)):
            return
        self._gaps.append(self._calm)
        past = MEMORY * self._exposure
        if len(self._gaps) == STREAK:
            past = min(past, STREAK_DOUBT * sum(self._gaps))
        self._failures, self._exposure, self._calm = MEMORY * self._failures + 1, past + self._calm, 0

    def mtbf(self, nodes: int, running: float = 0) -> float:
        """Of `nodes` together, after they have been `running` so many more seconds without a failure."""
        return ((self._exposure + self._calm) / nodes + running) / self._failures


def _is_machine_failure(attempt: AttemptRecord) -> bool:
    if attempt.drilled:
        return False
    return attempt.scope in ("hardware", "fabric") or attempt.cause == Cause.BAD_HOST


def _is_loop(before: AttemptRecord, attempt: AttemptRecord, seconds: float) -> bool:
    """A bug can look like a dead rank or a hang, but it comes back soon and at the same step."""
    return (
        attempt.cause != Cause.BAD_HOST
        and not attempt.progressed
        and (attempt.cause, attempt.step) == (before.cause, before.step)
        and (attempt.step is not None or seconds < UNRELATED_AFTER)
    )


def covered_share(attempts: Sequence[AttemptRecord]) -> float:
    """`COVERED_SHARE`, refined by the latest failure saves that were tried after the machine's failures."""
    tried = [each for each in attempts if each.failure_save_seconds is not None and _is_machine_failure(each)]
    saved = [each.failure_save_step is not None for each in tried[-LATEST_TRIES:]]
    return (PRIOR_TRIES * COVERED_SHARE + sum(saved)) / (PRIOR_TRIES + len(saved))


def mirror_period(stage: Stage, save_seconds: float) -> float:
    """Between two snapshots, which stall training as a save does. Infinite if the mirror gives up."""
    if stage.checkpoints.on_failure:
        return MIRROR_SECONDS
    return snapshot_interval(MIRROR_SECONDS, save_seconds, is_first=False) or math.inf


def optimal_interval(save_seconds: float, mtbf: float) -> float:
    """Daly's refinement of Young's sqrt(2 * save * MTBF): the training time between two saves."""
    if save_seconds >= 2 * mtbf:
        return mtbf
    ratio = math.sqrt(save_seconds / (2 * mtbf))
    return math.sqrt(2 * save_seconds * mtbf) * (1 + ratio / 3 + ratio**2 / 9) - save_seconds


def interval_for(
    stage: Stage,
    mtbf: float,
    save_seconds: float | None = None,
    can: Collection[str] = (),
    covered: float = COVERED_SHARE,
) -> float:
    """The stage's setting, or else the optimum in whole seconds for the failures that need a periodic save.

    Any failure of the head node is taken to be among those.
    """
    if stage.checkpoints.every != "auto":
        return stage.checkpoints.every
    cost = ASSUMED_SAVE_SECONDS if save_seconds is None else max(0, save_seconds)
    if "save-on-failure" in can or ("mirror" in can and _mirror_helps(stage, mtbf, cost)):
        mtbf /= 1 - covered * (1 - 1 / stage.nodes)
    return max(1, math.ceil(min(optimal_interval(cost, mtbf), stage.walltime / SAVES_A_JOB)))


def _mirror_helps(stage: Stage, mtbf: float, save_seconds: float) -> bool:
    """It ends with its job and fits no other size, so it needs a spare. And it must be the fresher."""
    return stage.spares > 0 and mirror_period(stage, save_seconds) < optimal_interval(save_seconds, mtbf)


def advised_interval(
    stage: Stage,
    attempts: Sequence[AttemptRecord] = (),
    save_seconds: float | None = None,
    now: float | None = None,
    *,
    can: Collection[str] = (),
) -> float:
    """Seconds between saves, given the attempts of all the campaign's stages in time order.

    `save_seconds` is the measured cost of a save. An attempt that has not ended counts until `now`,
    but for no more than a walltime, since its job may have died without a word. `can` is what the
    trainer says that it can do: with "save-on-failure" or "mirror", only the failures that those miss count.
    """
    rate = FailureRate(stage.site.node_mtbf)
    for attempt in attempts:
        if attempt.ended is not None:
            rate.observe(attempt, attempt.ended - attempt.started)
        elif now is not None:
            rate.observe(attempt, min(now - attempt.started, stage.walltime))
    return interval_for(stage, rate.mtbf(stage.nodes), save_seconds, can, covered_share(attempts))
