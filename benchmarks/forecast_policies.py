"""Simulated against Daly, an oracle and blind swaps: python benchmarks/forecast_policies.py"""

import math
import random
from dataclasses import replace

from campaign.base.diagnosis import Cause
from campaign.forecast.abilities import KINDS, Abilities
from campaign.forecast.assumptions import BUSY_HANG, DEVICE_ERROR, Assumptions
from campaign.forecast.shapes import with_advised_spares
from campaign.forecast.simulation import Scenario, simulate
from campaign.policy.interval import optimal_interval
from campaign.policy.recovery import Decision
from campaign.spec.site import Site
from campaign.spec.stage import Checkpoints, Limits, Stage, WatchdogSettings

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
ENDLESS = Limits(repeats=10**6, attempts=10**6, jobs=10**6)
PLAIN = Assumptions(mix=((DEVICE_ERROR, 1),), burst_chance=0, lemon_share=0, job_start=0)

# The share of the highest failure rate that is in force, over a run from 0 to 1.
DRIFTS = {
    "steps up": lambda part: 0.1 if part < 0.5 else 1,
    "steps down": lambda part: 1 if part < 0.5 else 0.1,
    "climbs": lambda part: 10 ** (min(part, 1) - 1),
    "falls": lambda part: 10 ** -min(part, 1),
    "flips every 5 days": lambda part: (0.1, 1)[int(part * 6) % 2],
}


def against_daly(mtbf, save, restart, failures):
    """Simulated wall time over that of Daly's closed form."""
    interval = optimal_interval(save, mtbf)
    stage = Stage(name="daly", walltime=1e12, checkpoints=Checkpoints(every=interval), limits=ENDLESS)
    given = replace(PLAIN, node_mtbf=mtbf, save=save, restart=restart)
    slowdown = mtbf * math.exp(restart / mtbf) * math.expm1((interval + save) / mtbf) / interval
    tally = simulate(Scenario(stage, 100 * mtbf * failures, given), seed=0, attempts=failures, runs=1)
    return 1 / tally.goodput / slowdown


def against_oracle(drift, worst_mtbf, runs, live=True):
    """`auto`'s lost time over the oracle's: all of it, and only saves and repeated work.

    Only the job's MTBF matters here, so a few nodes stand for many. The prior is right at the start.
    """
    nodes, work = 32, 30 * DAY
    site = Site(node_mtbf=nodes * worst_mtbf / drift(0))
    stage = Stage(name="drift", site=site, nodes=nodes, spares=nodes, walltime=DAY)
    given = Assumptions(nodes * worst_mtbf, save=5.4, lemon_share=0, drift=lambda time: drift(time / work))
    told = Scenario(stage, work, given, oracle=lambda time: worst_mtbf / drift(time / work))
    auto = Scenario(stage, work, replace(given, trainer=Abilities("live" if live else "launch")))
    ours, best = (simulate(scenario, seed=0, attempts=10**6, runs=runs) for scenario in (auto, told))
    return (
        sum(ours.losses.values()) / sum(best.losses.values()),
        (ours.saving + ours.repeating) / (best.saving + best.repeating),
    )


def blind_policy():
    """Drops the host that a message names, and otherwise any host; ends the job without a spare."""
    chance = random.Random(0)

    def decide(diagnosis, situation):
        if diagnosis.cause == Cause.WALLTIME:
            return Decision("handover", "the successor takes over")
        out = diagnosis.blame if diagnosis.cause == Cause.BAD_HOST else (chance.choice(situation.active),)
        return Decision("swap" if situation.spares else "handover", "a host is dropped", exclude=out)

    return decide


def against_blind_swaps(nodes, runs):
    """Our tally, and that of a 30-minute watchdog with blind swaps, the same spares and `auto`."""
    given = Assumptions(3 * YEAR, save=5.4)
    stage = with_advised_spares(Stage(name="train", nodes=nodes, walltime=DAY), given.node_mtbf)
    slow = stage.model_copy(update={"watchdog": WatchdogSettings(startup=1800, step=1800)})
    scenarios = Scenario(stage, 30 * DAY, given), Scenario(slow, 30 * DAY, given, blind_policy())
    return [simulate(scenario, seed=0, attempts=10**6, runs=runs) for scenario in scenarios]


def with_slow_hangs(kind, runs):
    """Goodput on 10,624 nodes if hangs that look busy only spin, and if they all look like work."""
    given = Assumptions(3 * YEAR, save=5.4, trainer=KINDS[kind])
    stage = with_advised_spares(Stage(name="train", nodes=10624, walltime=DAY), given.node_mtbf)
    looping = replace(BUSY_HANG, symptom="loop")
    slow = replace(
        given, mix=tuple((looping if each is BUSY_HANG else each, share) for each, share in given.mix)
    )
    return [simulate(Scenario(stage, 30 * DAY, each), 0, 10**6, runs).goodput for each in (given, slow)]


def main():
    for kind in ("ordered", "replicas"):
        quick, slow = with_slow_hangs(kind, runs=10)
        print(f"10624 nodes, {kind}: goodput {quick:.2%}; if busy hangs take 30 minutes {slow:.2%}")
    for mtbf, save, restart in ((2.47 * HOUR, 5.4, 120), (12.8 * HOUR, 300, 600), (HOUR, 300, 600)):
        error = against_daly(mtbf, save, restart, failures=30_000) - 1
        print(f"Daly: MTBF {mtbf / HOUR:g}h, save {save}s, restart {restart}s: {error:+.2%}")
    for worst in (1.28, 2.47):
        for name, drift in DRIFTS.items():
            live, fixed = (against_oracle(drift, worst * HOUR, 5, live) for live in (True, False))
            print(
                f"oracle: {worst}h at worst, rate {name}: all {live[0]:.3f}, saves and repeats "
                f"{live[1]:.3f}; advised only at launch {fixed[0]:.3f}, {fixed[1]:.3f}"
            )
    for nodes, runs in ((2048, 10), (10624, 4)):
        for name, tally in zip(("ours", "blind"), against_blind_swaps(nodes, runs), strict=True):
            print(
                f"{nodes} nodes, {name}: goodput {tally.goodput:.1%}, {tally.failures / runs:.0f} failures, "
                f"{tally.jobs / runs:.0f} jobs, {tally.stops} stops in {runs} runs {tally.stop_reason}"
            )


if __name__ == "__main__":
    main()
