"""Preloaded into a recipe's ranks: notes each step that begins, and strikes at a chosen phase of one."""

import json
import os
import signal
from pathlib import Path

from campaign.node.trainer.failure_save import FailureSaver
from campaign.train import Guard, shards
from campaign_recipes.model.policy import Policy
from campaign_recipes.optimizer import Learner

FOLDER = Path(os.environ["AIMED_FOLDER"])


def reach(phase):
    order = FOLDER / f"{phase}-{os.environ['RANK']}"
    if order.exists():
        fault = json.loads(order.read_text())
        order.unlink()
        for pid in sorted({*fault["others"], os.getpid()}, key=lambda pid: pid == os.getpid()):
            if Path(f"/proc/{pid}").exists():
                os.kill(pid, signal.Signals[fault["signal"]])


def wrap(owner, name, before=None, after=None):
    inner = getattr(owner, name)

    def outer(*arguments, **keywords):
        if before:
            reach(before)
        result = inner(*arguments, **keywords)
        if after:
            reach(after)
        return result

    setattr(owner, name, outer)


def begin(guard, step, inner=Guard.begin):
    with open(FOLDER / f"begun-{os.environ['CAMPAIGN_ATTEMPT']}", "a") as file:
        file.write(f"{step}\n")
    return inner(guard, step)


def before_update(saver, inner=FailureSaver.before_update):
    is_first = saver._next == "not begun"
    if is_first:
        reach("before the barrier")
    inner(saver)
    if is_first:
        reach("after the barrier")


Guard.begin, FailureSaver.before_update = begin, before_update
wrap(Policy, "log_probs", before="forward", after="backward")
wrap(Learner, "_clip", before="clipping")
wrap(FailureSaver, "end_step", before="after the update", after="between steps")
wrap(shards, "write_shard", before="periodic save")
