"""How often the mirror takes a snapshot. Trainers import this, so it needs nothing else."""

MIRROR_SECONDS = 60.0  # unless the stage says otherwise
MOST_COST = 0.01  # of the training time
LONGEST_SECONDS = 600  # between two snapshots; any rarer, and checkpoints do as well


def snapshot_interval(wanted: float, cost: float, is_first: bool) -> float | None:
    """Seconds until the next snapshot, after one that held training up for `cost`. None means never.

    The first one allocates its buffers, so its cost says little.
    """
    needed = wanted if is_first else max(wanted, cost / MOST_COST)
    return needed if needed <= max(wanted, LONGEST_SECONDS) else None
