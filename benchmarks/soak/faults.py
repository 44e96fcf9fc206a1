"""The faults. Each strikes the running attempt, and later undoes what an administrator would undo."""

import contextlib
import errno
import math
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.soak.scene import Period, Scene
from benchmarks.soak.witness import ranks_of

OUTAGE_SECONDS = 8
STALL_SECONDS = 14  # longer than the watchdog's limits for a node and for a step
REPAIR_SECONDS = 120  # after which a lost node is put back, even if no attempt has followed
LATENCY_SECONDS = 0.005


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
    return _lose(scene, verb, [host])


def lose_several_nodes(scene):
    """All of the job's but the head."""
    return _lose(scene, "kill-node", scene.hosts()[1:])


def _lose(scene, verb, hosts):
    absences = [Period(host) for host in hosts]
    scene.absences += absences
    for host in hosts:
        scene.slurm.do(verb, host)
    with contextlib.suppress(AssertionError):  # too few nodes may be left for a job to start
        scene.await_next_attempt(REPAIR_SECONDS)
    for absence in absences:
        threading.Thread(target=_revive, args=(scene.slurm, absence), daemon=True).start()
    return True


def _revive(slurm, absence):
    """Slurm may take minutes to look at the node again, and the faults go on meanwhile."""
    with contextlib.suppress(subprocess.CalledProcessError):
        slurm.do("revive-node", absence.name)
        absence.ended = time.time()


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


def fail_the_storage(scene, error, spare_the_head=False):
    with scene.storage.failing(error, host=f"!{scene.hosts()[0]}" if spare_the_head else "*"):
        time.sleep(OUTAGE_SECONDS)
    return True


def stall_the_storage(scene):
    with scene.storage.stalled():
        time.sleep(STALL_SECONDS)
    return True


def slow_the_storage(scene):
    """For as long as it takes to recover from a killed rank, and to commit a checkpoint."""
    with scene.storage.lagging(LATENCY_SECONDS):
        if struck := signal_a_rank(scene, signal.SIGKILL):
            scene.await_progress()
    return struck


def tear_a_checkpoint(scene):
    """The newest, while the ranks are stopped. One of them is then killed."""
    ranks = ranks_of(scene.project)
    for rank in ranks:
        rank.suspend()
    state = scene.project.state()
    folder = state.run.checkpoint_folder(state.plans.stages[scene.stage])
    # A Trainer's checkpoints have no checksums of their own, so one torn before its commit would go unseen.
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


class Fault(NamedTuple):
    share: int  # of a hundred faults
    strike: Callable[[Scene], bool]  # False if it found nothing to strike
    storage_only: bool = False  # so no host may be blamed for it


FAULTS = {
    "rank killed": Fault(19, partial(signal_a_rank, number=signal.SIGKILL)),
    "rank aborted": Fault(9, partial(signal_a_rank, number=signal.SIGABRT)),
    "rank hung": Fault(6, partial(signal_a_rank, number=signal.SIGSTOP)),
    "node frozen": Fault(3, partial(lose_a_node, verb="freeze-node")),
    "node cut off": Fault(3, partial(lose_a_node, verb="cut-node")),
    "node dead": Fault(3, partial(lose_a_node, verb="kill-node")),
    "head dead": Fault(3, partial(lose_a_node, verb="kill-node", head=True)),
    "several nodes dead": Fault(3, lose_several_nodes),
    "job cancelled": Fault(6, cancel_the_job),
    "controller away": Fault(4, lose_the_controller),
    "checkpoint torn": Fault(12, tear_a_checkpoint),
    "disk full": Fault(4, fill_the_disk, storage_only=True),
    "EIO everywhere": Fault(5, partial(fail_the_storage, error=errno.EIO), storage_only=True),
    "ESTALE everywhere": Fault(4, partial(fail_the_storage, error=errno.ESTALE), storage_only=True),
    "EIO on other nodes": Fault(
        4, partial(fail_the_storage, error=errno.EIO, spare_the_head=True), storage_only=True
    ),
    "ESTALE on other nodes": Fault(
        4, partial(fail_the_storage, error=errno.ESTALE, spare_the_head=True), storage_only=True
    ),
    "storage stalled": Fault(4, stall_the_storage, storage_only=True),
    "storage slow": Fault(4, slow_the_storage),
}


def schedule(count, kinds, chance):
    """Every kind comes once, if the count allows, and then by its share."""
    whole = sum(FAULTS[name].share for name in kinds)
    rest = [name for name in kinds for _ in range(math.ceil(FAULTS[name].share * count / whole) - 1)]
    deck = chance.sample(kinds, min(count, len(kinds)))
    deck += chance.sample(rest, count - len(deck))
    chance.shuffle(deck)
    return deck
