"""The faults. Each strikes the running attempt, and later undoes what an administrator would undo."""

import contextlib
import functools
import random
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field

import psutil

from benchmarks.soak.witness import ranks_of
from tests.support.campaigns import Project
from tests.support.cluster import Cluster

OUTAGE_SECONDS = 8


@dataclass
class Scene:
    project: Project
    slurm: Cluster
    chance: random.Random
    damaged: set = field(default_factory=set)  # checkpoints that a fault has spoilt, by stage and step
    stage: str = ""
    attempt: object = None

    def hosts(self):
        """Those of the job, the head first."""
        return self.project.state().slots(self.stage)[self.attempt.slot - 1].outcome_record["hosts"]

    def await_next_attempt(self):
        state = self.project.state()

        def moved_on():
            state.refresh()
            attempts = state.history.stage(self.stage).attempts
            return len(attempts) > self.attempt.number or not state.status(self.stage).can_go_on

        self.project.wait(moved_on, "the next attempt", timeout=600)


def signal_a_rank(scene, number):
    ranks = ranks_of(scene.project)
    if not ranks:
        return False
    with contextlib.suppress(psutil.NoSuchProcess):
        scene.chance.choice(ranks).send_signal(number)
    scene.await_next_attempt()
    return True


def lose_a_node(scene, verb, head=False):
    first, *others = scene.hosts()
    host = first if head else scene.chance.choice([name for name in scene.attempt.hosts if name in others])
    scene.slurm.do(verb, host)
    scene.await_next_attempt()
    threading.Thread(target=_revive, args=(scene.slurm, host), daemon=True).start()
    return True


def _revive(slurm, host):
    """Slurm may take minutes to look at the node again, and the faults go on meanwhile."""
    with contextlib.suppress(subprocess.CalledProcessError):
        slurm.do("revive-node", host)


def cancel_the_job(scene):
    scene.slurm.client("scancel", scene.attempt.job)
    scene.await_next_attempt()
    return True


def lose_the_controller(scene):
    """A rank dies meanwhile, so that a launch is needed just when none can work."""
    scene.slurm.do("stop-controller")
    for rank in ranks_of(scene.project)[:1]:
        rank.kill()
    time.sleep(OUTAGE_SECONDS)
    scene.slurm.do("start-controller")
    return True


def fill_the_disk(scene):
    ballast = scene.project.dir.with_name("ballast")
    end = time.monotonic() + OUTAGE_SECONDS
    with open(ballast, "wb", buffering=0) as file:
        while time.monotonic() < end:  # whatever is freed is taken at once
            try:
                file.write(bytes(1 << 20))
            except OSError:
                time.sleep(0.01)
    ballast.unlink()
    return True


def tear_a_checkpoint(scene):
    """The newest, while the ranks are stopped. One of them is then killed."""
    ranks = ranks_of(scene.project)
    for rank in ranks:
        rank.suspend()
    state = scene.project.state()
    folder = state.run.checkpoint_folder(state.plans.stages[scene.stage])
    whole = sorted((path.parent for path in folder.glob("step-*/.complete")), key=lambda p: int(p.name[5:]))
    if torn := len(whole) > 2:
        scene.damaged.add((scene.stage, int(whole[-1].name[5:])))
        shard = scene.chance.choice(sorted(whole[-1].glob("*.distcp")))
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 1
        shard.write_bytes(scene.chance.choice([data, data[: len(data) // 2], b""]))
    for rank in ranks[:1] if torn else ():
        rank.kill()
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.resume()
    if torn:
        scene.await_next_attempt()
    return torn


# Each with its share of a hundred faults. A fault returns False if it found nothing to strike.
FAULTS = {
    "rank killed": (24, functools.partial(signal_a_rank, number=signal.SIGKILL)),
    "rank aborted": (12, functools.partial(signal_a_rank, number=signal.SIGABRT)),
    "rank hung": (10, functools.partial(signal_a_rank, number=signal.SIGSTOP)),
    "node frozen": (5, functools.partial(lose_a_node, verb="freeze-node")),
    "node cut off": (5, functools.partial(lose_a_node, verb="cut-node")),
    "node dead": (5, functools.partial(lose_a_node, verb="kill-node")),
    "head dead": (4, functools.partial(lose_a_node, verb="kill-node", head=True)),
    "job cancelled": (8, cancel_the_job),
    "controller away": (6, lose_the_controller),
    "disk full": (6, fill_the_disk),
    "checkpoint torn": (15, tear_a_checkpoint),
}


def schedule(count, chance):
    """Every kind comes in its share, and at least once."""
    deck = [name for name, (share, _) in FAULTS.items() for _ in range(max(1, round(share * count / 100)))]
    chance.shuffle(deck)
    return deck
