"""What the faults act on, and the record of what they have done."""

import math
import random
import time
from dataclasses import dataclass, field

from campaign.journal.history import AttemptRecord
from tests.support.campaigns import Project
from tests.support.cluster import Cluster
from tests.support.faulty_storage import FaultyStorage

STEPS_A_FAULT = {"trainer": 20, "pretrain": 12, "sft": 12, "grpo": 4}  # so that faults strike all
PATIENCE_SECONDS = 600  # for progress after a fault


@dataclass
class Period:
    """Of a fault or of a host's absence, in the journal's time."""

    name: str
    began: float = field(default_factory=time.time)
    ended: float = math.inf

    def covers(self, moment):
        return self.began <= moment <= self.ended


@dataclass
class Scene:
    project: Project
    slurm: Cluster
    storage: FaultyStorage
    chance: random.Random
    struck: list[Period] = field(default_factory=list)  # each fault, until the next checkpoint
    absences: list[Period] = field(default_factory=list)  # each host that was taken away, until it is back
    damaged: set = field(default_factory=set)  # checkpoints that a fault has spoilt, by stage and step
    stage: str = ""
    step: int = 0
    attempt: AttemptRecord | None = None

    def hosts(self):
        """Those of the job, the head first."""
        return self.project.state().slots(self.stage)[self.attempt.slot - 1].outcome_record["hosts"]

    def await_next_attempt(self, seconds=PATIENCE_SECONDS):
        state = self.project.state()

        def moved_on():
            state.refresh()
            attempts = state.history.stage(self.stage).attempts
            return len(attempts) > self.attempt.number or not state.status(self.stage).can_go_on

        self.project.wait(moved_on, "the next attempt", seconds)

    def await_progress(self):
        """Until a running attempt commits another checkpoint. False at the campaign's end."""
        state, since = self.project.state(), time.time()

        def found():
            state.refresh()
            for name in STEPS_A_FAULT:
                for attempt in state.history.stage(name).attempts[-1:]:
                    saved = state.history.generation(state.plans.stages[name]).committed_at
                    if attempt.ended is None and attempt.progressed and max(saved.values()) > since:
                        self.stage, self.step, self.attempt = name, max(saved), attempt
                        return "progress"
            return not state.status("grpo").can_go_on and "end"

        return self.project.wait(found, "progress", PATIENCE_SECONDS) == "progress"
