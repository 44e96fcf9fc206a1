"""A rank that logs a step and waits. SIGUSR1 ends it with a last word and the exit code 3."""

import os
import signal
import sys
import time


def leave(*_):
    print(f"rank {os.environ['RANK']} on {os.environ['CAMPAIGN_HOST']} leaves", file=sys.stderr, flush=True)
    os._exit(3)


signal.signal(signal.SIGUSR1, leave)
print("step: 1  loss: 1.0", flush=True)
time.sleep(600)
