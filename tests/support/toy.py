"""A trainer that never imports the package, with faults that a test can script.

Each step folds its number into a running value, so a wrong resume gives a wrong result.
A fault is `KIND:STEP[:KEY=VALUE...]`, where a key is attempt, rank or host; attempt defaults to 1.
"""

import argparse
import ctypes
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path


def fold(value, step):
    return (value * 31 + step) % 1_000_003


def expected(steps):
    value = 0
    for step in range(1, steps + 1):
        value = fold(value, step)
    return value


def trace(event, **fields):
    names = ("STAGE", "JOB", "ATTEMPT", "HOST", "RESUME", "RUN_ID")
    fields |= {name.lower(): os.environ[f"CAMPAIGN_{name}"] for name in names}
    with open(os.environ.get("TRACE", os.devnull), "a") as file:
        line = {"event": event, "rank": RANK, "pid": os.getpid(), "time": time.time(), **fields}
        file.write(json.dumps(line) + "\n")


def save(step, value):
    folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}")
    if RANK == 0 and not (folder / ".complete").exists():
        folder.mkdir(exist_ok=True)
        (folder / "state.json").write_text(json.dumps({"step": step, "value": value}))
        (folder / ".complete").touch()


def chatter():
    while True:
        print("still here", flush=True)
        time.sleep(0.2)


def held_spin_lock():
    """Whoever asks for it next spins in native code. The caller is made nice, to spare other tests."""
    os.nice(max(0, 5 - os.nice(0)))
    libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    return lock


def wait_like_a_device(work, with_gil):
    """As in a backward pass under XCCL: a thread with no Python frame spins, and the main one joins it."""
    patience = time.monotonic() + 0.5
    while not work.is_completed() and time.monotonic() < patience:
        time.sleep(0.002)
    if not work.is_completed():
        libc, lock, thread = ctypes.CDLL(None), held_spin_lock(), ctypes.c_ulong()
        work.get_future().then(lambda _: libc.pthread_spin_unlock(lock))
        libc.pthread_create(ctypes.byref(thread), None, libc.pthread_spin_lock, lock)
        (ctypes.PyDLL(None) if with_gil else libc).pthread_join(thread, None)
    work.wait()


def strike(fault, step):
    """True if the run is poisoned from here on."""
    kind, at, *conditions = fault.split(":")
    wanted = {"attempt": "1"} | dict(condition.split("=") for condition in conditions)
    here = {"attempt": os.environ["CAMPAIGN_ATTEMPT"], "rank": str(RANK), "host": os.environ["CAMPAIGN_HOST"]}
    if step != int(at) or any(value not in ("any", here[key]) for key, value in wanted.items()):
        return False
    trace("fault", kind=kind, step=step)
    if kind == "nan":
        return True
    if kind in ("compute", "save"):  # a long evaluation or a long save, and no fault at all
        if kind == "save":
            Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}").mkdir()
        end = time.monotonic() + 90
        while time.monotonic() < end:
            time.sleep(1) if kind == "save" else sum(range(10**5))
        return False
    if kind in ("spin", "spin-gil"):
        (ctypes.CDLL if kind == "spin" else ctypes.PyDLL)(None).pthread_spin_lock(held_spin_lock())
    if kind == "loop":
        held_spin_lock()
        while True:
            step = fold(step, 1)
    if kind == "raise":
        raise ValueError("a scripted error")
    if kind == "exit":
        os._exit(1)
    if kind == "torn":
        Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}").mkdir()
    if kind == "hang":
        threading.Thread(target=chatter, daemon=True).start()
        threading.Event().wait()
    os.kill(os.getpid(), {"abort": signal.SIGABRT, "stop": signal.SIGSTOP}.get(kind, signal.SIGKILL))
    return False


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--pace", type=float, default=0.01)
    parser.add_argument("--until", help="go on past --steps until this file exists")
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--gloo", action="store_true")
    parser.add_argument("--spin", action="store_true", help="wait for collectives as a device does")
    parser.add_argument("--gil", help="RANK:STEP, at which that rank waits with the GIL held")
    parser.add_argument("--deaf", action="store_true", help="ignore the stop file")
    parser.add_argument("--outlive-sigterm", action="store_true")
    options = parser.parse_args()
    if options.outlive_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    resume = os.environ["CAMPAIGN_RESUME"]
    state = json.loads(Path(resume, "state.json").read_text()) if resume else {"step": 0, "value": 0}
    step, value = state["step"], state["value"]
    if options.gloo:
        if options.spin:
            os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # so nothing shows as pending
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
    trace("start", step=step, inputs={k: v for k, v in os.environ.items() if "CAMPAIGN_INPUT" in k})
    while True:
        finished = step >= options.steps and (not options.until or os.path.exists(options.until))
        asked = not options.deaf and os.path.exists(os.environ["CAMPAIGN_STOP_FILE"])
        if options.gloo:
            votes = torch.tensor([finished, asked], dtype=torch.int32)
            if options.spin:
                with_gil = options.gil == f"{RANK}:{step}" and os.environ["CAMPAIGN_ATTEMPT"] == "1"
                wait_like_a_device(dist.all_reduce(votes, async_op=True), with_gil)
            else:
                dist.all_reduce(votes)
            finished, asked = votes.tolist()
        if finished:
            break
        if asked:
            save(step, value)
            sys.exit(75)
        step += 1
        if any([strike(fault, step) for fault in options.fault]):  # noqa: C419  (each has its turn)
            value = math.nan
        time.sleep(options.pace)
        value = fold(value, step)
        if RANK == 0:
            print(f"step: {step}  loss: {1 + 1 / step + 0 * value:.4f}", flush=True)
        if options.every and step % options.every == 0:
            save(step, value)
    if RANK == 0 and "CAMPAIGN_OUTPUT_RESULT" in os.environ:
        Path(os.environ["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps({"step": step, "value": value}))
    if options.gloo:
        dist.barrier()
        dist.destroy_process_group()
    trace("end", step=step)


RANK = int(os.environ.get("RANK", 0))

if __name__ == "__main__":
    main()
