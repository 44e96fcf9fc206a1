"""Dating a divergence in the checkpoints' own numbers, which need not be those of the log."""

from collections import deque

_REMEMBERED = 20_000  # readings
_EPOCH_RATIO = 4  # a log this far ahead of the newest checkpoint counts something else


class Numbering:
    """Logs may count within each epoch or not at all, and checkpoints may be named by their epoch."""

    def __init__(self, resumed_from: int) -> None:
        self._resumed_from = resumed_from
        self._readings: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)  # step, and newest checkpoint
        self._highest = resumed_from
        self._unreliable = False

    def __len__(self) -> int:
        return len(self._readings)

    def take(self, logged: int | None, newest_checkpoint: int) -> int:
        """Returns the step under which the guard gets the reading."""
        last = self._readings[-1][0] if self._readings else self._resumed_from
        step = max(last, newest_checkpoint) + 1 if logged is None else logged
        self._unreliable |= logged is None or 2 * step < last
        self._highest = max(self._highest, step)
        self._readings.append((step, newest_checkpoint))
        return step

    def agrees(self, newest_checkpoint: int) -> bool:
        return not self._unreliable and not 0 < _EPOCH_RATIO * newest_checkpoint < self._highest

    def checkpoint_before(self, trusted: int) -> int:
        """The newest checkpoint that there was when the last trusted step was logged."""
        later = float("inf")
        for step, checkpoint in reversed(self._readings):
            if step <= trusted or step > later:
                return checkpoint
            later = step
        return self._resumed_from
