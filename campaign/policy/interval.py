"""How often to save."""

import math

from campaign.spec.stage import Stage

ASSUMED_SAVE_SECONDS = 10
ASSUMED_NODE_MTBF = 3 * 365.25 * 86400


def advised_interval(stage: Stage) -> float:
    """The stage's setting, or else Young's formula on the site's failure rate; four saves a job at least."""
    if stage.checkpoints.every != "auto":
        return stage.checkpoints.every
    mtbf = (stage.site.node_mtbf or ASSUMED_NODE_MTBF) / stage.nodes
    return math.ceil(min(math.sqrt(2 * ASSUMED_SAVE_SECONDS * mtbf), stage.walltime / 4))
