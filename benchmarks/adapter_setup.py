"""What the benchmarks of the adapters' cost share: a job's variables, and training with and without."""

import json
import os
import tempfile

from campaign.node.trainer import protocol, run

ROUNDS = 7


def pose_as_job(folder, **more):
    """Give this process an attempt's settings. The ranks exchange at every step, as when steps are long."""
    settings = {"version": protocol.VERSION, "owner": "train/1", "claims": folder, "folder": folder}
    os.environ[protocol.VARIABLE] = json.dumps({**settings, "orders_saves": True, **more})
    os.environ.update(CAMPAIGN_ATTEMPT="1", CAMPAIGN_CHECKPOINTS=folder, CAMPAIGN_STOP_FILE=f"{folder}/stop")
    run.MOST_STEPS_UNEXCHANGED = 1


def compare(job, milliseconds_a_step):
    """Call `milliseconds_a_step(folder)` by turns without and with the adapter. Prints the least of each."""

    def train(followed):
        with tempfile.TemporaryDirectory() as folder:
            pose_as_job(folder)
            job.aside = not followed
            milliseconds = milliseconds_a_step(folder)
        assert job.aside != followed
        return milliseconds

    without, with_it = map(min, zip(*((train(False), train(True)) for _ in range(ROUNDS)), strict=True))
    print(f"{without:.2f} ms a step without, {with_it:.2f} ms with: {with_it - without:.2f} ms more")
