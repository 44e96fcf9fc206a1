"""Trainers that end in odd ways: `quirks.py KIND`. Each logs 20 steps of 20, and saves every tenth."""

import json
import os
import signal
import sys
import time
from pathlib import Path

kind, env = sys.argv[1], os.environ
first_attempt, leads = env["CAMPAIGN_ATTEMPT"] == "1", env.get("RANK", "0") == "0"
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))


def save(step):
    folder = Path(env["CAMPAIGN_CHECKPOINTS"], env.get("SUBFOLDER", ""), f"step-{step}")
    if leads:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".complete").touch()


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


step = int(env["CAMPAIGN_RESUME"].rpartition("-")[2] or 0)
while step < 20 and not asked:
    step += 1
    if leads:
        print(f"step {step}/20 loss 2.1", flush=True)
    if step % 10 == 0:
        save(step)
    if first_attempt and step == 12:
        if kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "quotes":
            print("RuntimeError: CUDA error: uncorrectable ECC error encountered", flush=True)
            wait_until(lambda: os.path.exists(env["CAMPAIGN_STOP_FILE"]))
            sys.exit(75)
        if kind == "exports-when-asked":
            wait_until(lambda: asked)
            save(step)
        if kind == "exports-early":
            Path(env["CAMPAIGN_OUTPUT_RESULT"]).write_text(json.dumps({"step": step}))
            os.utime(env["CAMPAIGN_OUTPUT_RESULT"], (time.time() - 60,) * 2)
        if kind == "stops-early":
            break
if kind == "exports-early" and first_attempt:
    os.abort()
if leads and "CAMPAIGN_OUTPUT_RESULT" in env:
    torn = kind == "aborts-in-export" and first_attempt
    Path(env["CAMPAIGN_OUTPUT_RESULT"]).write_text('{"st' if torn else json.dumps({"step": step}))
    # Later than the last step, however long the job takes to read that line.
    os.utime(env["CAMPAIGN_OUTPUT_RESULT"], (time.time() + 60,) * 2)
    Path("exported").touch()
if kind == "hangs":
    time.sleep(600)
if (kind == "aborts" and not leads) or (kind.startswith("aborts-") and first_attempt):
    wait_until(lambda: os.path.exists("exported"))
    os.abort()
