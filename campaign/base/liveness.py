"""A counter that long work advances, so that a job that is busy can be told from one that is stuck."""

_ticks = 0


def tick() -> None:
    """Call it from the job's main loop, and from each turn of any loop that the main loop may wait for."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    return _ticks
