"""Tells each attempt of a job from which earlier ones it may take a snapshot in the nodes' memory."""

import logging

from campaign.chain.stage_run import StageRun
from campaign.policy.mirror import MirrorFacts, has_loaded, may_exhaust_memory, mirror_refusal
from campaign.supervisor.agent_pool import AgentPool

log = logging.getLogger(__name__)


def lacks_memory_for_mirror(run: StageRun) -> bool:
    """Whether this job goes on without the mirror. A stage that asks for `on_failure` keeps it."""
    return not run.stage.checkpoints.on_failure and may_exhaust_memory(run.attempts, run.slot)


class MirrorOffer:
    """The snapshots last no longer than the job's agents, so none of this needs to be in the journal."""

    def __init__(self, agents: AgentPool) -> None:
        self._agents = agents
        self._since: int | None = None  # the first attempt whose snapshots the next may use
        self._last = 0  # the number of this job's last attempt
        self._doubted = False

    @property
    def is_open(self) -> bool:
        return self._since is not None

    def note_end(self, attempt: int, doubted: bool) -> None:
        self._last, self._doubted = attempt, doubted

    def decide(self, run: StageRun, nodes: int) -> int | None:
        """Call once before each attempt. The nodes drop the snapshots that it may not use."""
        if not self._last:
            return None
        self._since = self._choose(run, nodes)
        self._agents.tell(self._agents.connected(), {"do": "drop", "before": self._since or self._last + 1})
        return self._since

    def _choose(self, run: StageRun, nodes: int) -> int | None:
        attempts, generation = run.attempts, run.generation
        if not attempts or attempts[-1].number != self._last:  # the stage was rerun
            return None
        last, since = attempts[-1], self._since
        if has_loaded(last) and not last.from_mirror:
            since = last.number
        if since is None or (has_loaded(last) and "mirror" not in last.can):
            return None
        if lacks_memory_for_mirror(run):
            return None
        facts = MirrorFacts(
            attempts,
            run.version.revision,
            nodes,
            rolled_back=any(old.attempt >= last.number for old in generation.rollbacks),
            replays=generation.open_replay is not None,
            doubted=self._doubted,
            was_offered=since < last.number,
            suspects=generation.suspect_hosts,
        )
        if why := mirror_refusal(facts):
            log.info("The mirror is not resumed from, because %s.", why)
            return None
        return since
