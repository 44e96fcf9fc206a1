"""Runs inside a trainer under test: notes each step, and causes the faults that `faults.py` has planned.

A script calls `before_step` on every rank before each update, and `poison` once the gradients are there.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch

PACE = 0.1  # seconds that each step sleeps, so that orders arrive within a step or two


def planned(fault):
    return json.loads(os.environ.get("FAULTS", "{}")).get(fault)


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def trace(event, **fields):
    where = {"stage": os.environ.get("CAMPAIGN_STAGE"), "attempt": int(os.environ.get("CAMPAIGN_ATTEMPT", 0))}
    with open(os.environ["TRACE"], "a") as file:
        file.write(json.dumps({"event": event, **where, **fields}) + "\n")


def digest(model):
    """Of this rank's share of the weights that are trained."""
    trained = (weight.detach() for weight in model.parameters() if weight.requires_grad)
    shares = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in trained)
    return hashlib.sha256(b"".join(share.float().numpy().tobytes() for share in shares)).hexdigest()[:16]


def strikes(fault, step, on_rank):
    """Each fault happens once, or once at each of its steps."""
    steps = planned(fault)
    if step not in (steps if isinstance(steps, list) else [steps]) or rank() != on_rank:
        return False
    done = Path(f"{os.environ['TRACE']}-{fault}-{step}")
    if done.exists():
        return False
    done.touch()
    trace(fault, step=step)
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_next_save():
    plain_save = torch.save

    def save(value, file, *args, **kwargs):
        plain_save(value, file, *args, **kwargs)
        if isinstance(file, str | os.PathLike):
            os.truncate(file, os.path.getsize(file) // 2)
        die()

    torch.save = save


def before_step(step, model):
    if rank() == 0:
        trace("step", step=step, weights=digest(model), ranks=ranks())
    if strikes("kill", step, ranks() - 1):
        die()
    if strikes("kill_in_save", step, 0):
        die_in_next_save()
    if strikes("hang", step, ranks() - 1):
        time.sleep(3600)
    if strikes("stop", step, 0) or strikes("walltime", step, 0):
        while not os.path.exists(os.environ["CAMPAIGN_STOP_FILE"]):
            print("waiting to be asked to leave", flush=True)
            time.sleep(0.5)
    time.sleep(PACE)


def poison(step, model):
    """The bad batch turns the weights to NaN whenever it is trained on."""
    if step == planned("bad_batch"):
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad.fill_(float("nan"))
