"""Step numbers: one count for all of a log's losses, and its relation to the checkpoints' numbers."""

from collections import deque

_REMEMBERED = 20_000  # readings
_EPOCH_RATIO = 4  # a log this far ahead of the newest checkpoint counts something else
_SILENT_READINGS = 20  # of other losses, after which the leading one has stopped


class CommonSteps:
    """Numbers all losses by the fastest counter, since a critic, say, may count its own updates."""

    def __init__(self) -> None:
        self._leader, self._step = "", 0
        self._followers = _SILENT_READINGS  # readings since the leader's last

    def take(self, name: str, step: int) -> int:
        if name != self._leader and step < self._step and self._followers < _SILENT_READINGS:
            self._followers += 1
        else:
            self._leader, self._step, self._followers = name, step, 0
        return self._step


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
        """Whether the log and the checkpoints count the same steps."""
        return not self._unreliable and not 0 < _EPOCH_RATIO * newest_checkpoint < self._highest

    def checkpoint_before(self, trusted: int) -> int:
        """The newest checkpoint that there was when the last trusted step was logged."""
        later = float("inf")
        for step, checkpoint in reversed(self._readings):
            if step <= trusted or step > later:
                return checkpoint
            later = step
        return self._resumed_from
