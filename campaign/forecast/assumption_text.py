"""A forecast's assumptions in words."""

import math
from collections.abc import Collection, Iterator

from campaign.base.durations import format_duration as span
from campaign.forecast.assumptions import Assumptions, Symptom
from campaign.forecast.detection import DetectionDelay
from campaign.forecast.replay import TOGETHER_SECONDS
from campaign.forecast.request import Measured
from campaign.forecast.simulation import Scenario

DAY, YEAR = 86400, 365 * 86400
_WHEN_ASKED = {
    "saves": "and before the deadline",
    "leaves": "and leaves after a save that comes shortly before the deadline",
    "ignores": "but not before the deadline",
}


def describe_machine(scenario: Scenario) -> Iterator[str]:
    given = scenario.given
    yield from _failures(given)
    yield f"Failures are {', '.join(f'{share:.0%} {kind.name}' for kind, share in given.mix)}."
    detection = DetectionDelay(scenario.stage, given)
    hangs: tuple[Symptom, ...] = ("stall", "spin", "loop")
    stall, spin, loop = (span(detection.delay(symptom, given.restart)) for symptom in hangs)
    yield (
        f"The watchdog takes {stall} over a hang, and {spin} over one that looks busy, or {loop} if that "
        "is in a save. None is taken to move its stack or do I/O, which would take as long."
    )
    yield f"If the policy stops a stage, a person continues it after {span(given.attention)}."
    yield (
        "Diagnoses are right. Bugs, divergence, storage errors, preemption, maintenance and failures "
        "of idle spares are left out."
    )


def _failures(given: Assumptions) -> Iterator[str]:
    if trace := given.trace:
        yield (
            f"{trace.name} has {len(trace.faults):,} faults of {trace.nodes:,} nodes in "
            f"{trace.period / DAY:,.1f} days, so a node fails once in {trace.node_mtbf / YEAR:.3g} years."
        )
        yield (
            f"Each {trace.nodes:,} hosts replay it in a loop from a random moment, which keeps its bursts "
            f"and repeat offenders. Faults within {span(TOGETHER_SECONDS)} are one failure. Its kinds and "
            "repair times are not used."
        )
        return
    yield f"A node fails once in {span(given.node_mtbf)} of running, at random."
    yield (
        f"{given.burst_chance:.0%} of failures set off {given.burst_size} more, about "
        f"{span(given.burst_gap)} apart; the MTBF includes these."
    )
    yield (
        f"On top of that, {given.lemon_share:.2%} of nodes are lemons, which fail {given.lemon_factor:g} "
        "times as often and come back in every job until they are excluded."
    )


def describe_trainer(scenario: Scenario, measured: Collection[str], run: Measured | None) -> Iterator[str]:
    """`measured` names the costs that were taken from `run`."""
    given, trainer = scenario.given, scenario.given.trainer

    def cost(name: str, seconds: float | None = None) -> str:
        text = span(getattr(given, name) if seconds is None else seconds)
        return f"{text} (measured)" if name in measured else text

    when = {"live": "at the advised interval", "launch": "at the interval that is advised as it starts"}
    if trainer.interval == "own":
        about = "" if scenario.known_interval else "about "
        when["own"] = f"{about}every {cost('own_interval', scenario.interval(given.node_mtbf))}"
    yield f"It saves {when[trainer.interval]}, {_WHEN_ASKED[trainer.when_asked]} ({trainer.source})."
    share = f"{given.covered:.0%}" + (" (refined by the run)" if "covered" in measured else "")
    if trainer.on_failure == "save-on-failure":
        yield (
            f"After {share} of failures its replicas save the last whole step, unless the head or two "
            f"partners are lost. That takes {cost('failure_save', given.failure_save_seconds)}, and "
            f"{scenario.upkeep:.2%} of every step."
        )
    elif trainer.on_failure == "mirror" and math.isinf(scenario.mirror_period):
        yield "Its mirror turns itself off, since a snapshot would stall training for as long as a save."
    elif trainer.on_failure == "mirror":
        yield (
            f"Every {span(scenario.mirror_period)} it mirrors a snapshot, which stalls it as a save does. "
            f"It resumes from that after {share} of failures, unless two partners are lost or the job ends."
        )
    yield f"A save stalls training for {cost('save')}, and a step takes {cost('step')}."
    yield f"A restart takes {cost('restart')}, and a new job {cost('job_start')} more."
    yield (
        f"A job waits {cost('queue_wait')} in the queue on average, whatever its shape, and gets no "
        "excluded host."
    )
    if run and measured and run.stage.nodes != scenario.stage.nodes:
        yield f"The costs were measured on {run.stage.nodes:,} nodes, and are not scaled."
