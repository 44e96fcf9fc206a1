"""Tests a job's nodes in pairs before its first attempt, if the stage has `pair_test`.

`policy/pair_tests.py` chooses the pairs and judges the results, and `supervisor/pair_round.py` runs a round.
"""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from campaign.base import clock
from campaign.base.storage import retrying
from campaign.base.text import format_rate
from campaign.chain import environment
from campaign.chain.stage_python import command_variables, stage_python
from campaign.chain.stage_run import StageRun
from campaign.job.env_pack import Packer
from campaign.job.node_checks import NodeChecks
from campaign.journal.events import StageWarning
from campaign.journal.lease import Lease
from campaign.node import own_program
from campaign.policy.pair_tests import PairResult, PairVerdict, Rounds, judge_pairs, next_pairs, usual_speed
from campaign.policy.watchdog import Watchdog
from campaign.supervisor.attempt import AttemptSpec
from campaign.supervisor.node_preparer import NodePreparer
from campaign.supervisor.pair_round import PairRound

MOST_WALLTIME_SHARE = 0.25  # that the tests may take of a job
TOPIC = "pair test"

log = logging.getLogger(__name__)


class PairTester:
    """Runs the rounds once in a job, and has `NodeChecks` act on the verdict."""

    def __init__(
        self, nodes: NodeChecks, packer: Packer, preparer: NodePreparer, must_leave: Callable[[], bool]
    ) -> None:
        self._nodes, self._packer, self._preparer, self._must_leave = nodes, packer, preparer, must_leave
        self._has_run = False
        self._launched = 0

    def test_once(self, run: StageRun, lease: Lease) -> bool:
        """Returns whether nodes were tested now, so that the pool has to be filled again."""
        if self._has_run or not run.stage.pair_test:
            return False
        self._has_run = True
        usable = {*self._nodes.pool.active, *self._nodes.pool.spares}
        hosts = [host for host in self._nodes.pool.hosts if host in usable]
        if len(hosts) < 2:
            log.info("No pair test is run, as the job has only one usable node.")
            return False
        log.info("Testing %d nodes in pairs.", len(hosts))
        spec, began = self._rank_spec(run, lease, hosts), clock.monotonic()
        give_up = began + MOST_WALLTIME_SHARE * run.stage.walltime

        def interrupted() -> bool:
            return self._must_leave() or clock.monotonic() > give_up

        rounds: list[list[PairResult]] = []
        while pairs := next_pairs(hosts, rounds):
            results = retrying(self._run_round)(spec, pairs, not rounds, interrupted)
            if results is None:
                break
            rounds.append(results)
        if self._must_leave():
            return False
        verdict = judge_pairs(hosts, rounds)
        log.info(_summary(hosts, rounds, verdict, clock.monotonic() - began))
        _warn(run, verdict, unfinished=bool(pairs))
        self._nodes.apply_pair_verdict(run, verdict)
        return True

    def _run_round(
        self,
        spec: AttemptSpec,
        pairs: Sequence[tuple[str, ...]],
        first: bool,
        interrupted: Callable[[], bool],
    ) -> list[PairResult] | None:
        self._launched += 1  # numbered below zero, so that its processes are not taken for an attempt's
        own = replace(spec, number=-self._launched, folder=spec.folder / str(self._launched))
        return PairRound(own, self._nodes.agents, spec.stage.pair_test, hurry=first).run(pairs, interrupted)

    def _rank_spec(self, run: StageRun, lease: Lease, hosts: Sequence[str]) -> AttemptSpec:
        """The stage's Python, variables, binding and packed copy, with our program as its command."""
        stage, cwd = run.stage, environment.workdir(run.dir, run.version)
        env = environment.stage_environment(run.dir, run.version)
        env |= command_variables(stage, {**os.environ, **env})
        spec = AttemptSpec(
            number=0,
            stage=stage.model_copy(update={"launch": "ranks", "restart": "cold"}),
            hosts=tuple(hosts),
            argv=environment.command_line(stage),
            env=env,
            cwd=cwd,
            folder=lease.folder / "pairs",
            next_lease=lease.next_path,
            watchdog=Watchdog(stage.watchdog),
        )
        pack = self._packer.pack(run, spec)
        python = stage_python(stage, {**os.environ, **env})
        spec = replace(spec, argv=(python, own_program.__file__, "campaign.train.pair_rank"))
        ready = self._preparer.prepare(spec.stage, hosts, spec.command, pack, self._must_leave)
        return replace(spec, ready=ready)


def _summary(hosts: Sequence[str], rounds: Rounds, verdict: PairVerdict, seconds: float) -> str:
    results = [result for results in rounds for result in results]
    tested = {host for result in results for host in result.hosts}
    passed = tested.difference(verdict.broken, verdict.slow, verdict.doubted)
    count = "1 round" if len(rounds) == 1 else f"{len(rounds)} rounds"
    summary = f"{len(passed)} of {len(hosts)} nodes passed the pair test, in {count} and {seconds:.0f} s."
    bandwidth = usual_speed([result.bandwidth for result in results if result.bandwidth])
    flops = usual_speed([speed for result in results for speed in result.flops.values()])
    if not bandwidth:
        return summary
    return (
        f"{summary} All-reduce: {format_rate(bandwidth, 'B')}. Matrix product: {format_rate(flops, 'FLOP')}."
    )


def _warn(run: StageRun, verdict: PairVerdict, unfinished: bool) -> None:
    """Of a test that could not tell. A later one that can takes the warning back."""
    reason = ""
    if verdict.doubted:
        host, why = next(iter(verdict.doubted.items()))
        reason = (
            f"{len(verdict.doubted)} of the nodes did not pass the pair test, but nothing singles them out, "
            f"so they are not excluded. For {host}: {why}."
        )
    elif unfinished:
        reason = f"The pair test was given up after {MOST_WALLTIME_SHARE:.0%} of the walltime."
    if reason:
        log.warning("%s", reason)
    if reason != run.generation.warnings.get(TOPIC, ""):
        run.record(StageWarning(topic=TOPIC, reason=reason))
