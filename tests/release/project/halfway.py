"""Preloaded into the recipe. While the run directory has a file `hold`, step 6 waits to be stopped."""

import itertools
import os
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)


def hold(*_):
    if next(steps) == 6:
        marker = Path(os.environ["CAMPAIGN_DIR"], "hold")
        while marker.exists() and not os.path.exists(os.environ["CAMPAIGN_STOP_FILE"]):
            time.sleep(0.05)


register_optimizer_step_post_hook(hold)
