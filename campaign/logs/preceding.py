"""Keeps the last few kilobytes of a log, for the rare lines whose meaning depends on the lines above them."""

from functools import cache

from campaign.logs.lines import Sieve, readable
from campaign.logs.quotes import has_title
from campaign.logs.steps import hints, parse

_KEPT = 8000  # characters
_PAUSE_SECONDS = 2


class PrecedingText:
    """The text above a line. Nothing is searched until it is asked for, so healthy lines cost nothing.

    A `place` is where a line starts in the current block, and None the end of the log.
    """

    def __init__(self) -> None:
        self._earlier = ""  # the text before the block
        self._block = ""
        self._time = 0.0
        self._unpaused = 0  # characters between the last pause in the output and the block
        self._clear_until: dict[Sieve, int] = {}  # the place in the block above which a sieve found nothing

    def begin(self, block: str, now: float) -> None:
        """Take the next block of lines, which came at the time `now`."""
        self._earlier = self._above(None)
        self._unpaused += len(self._block)
        if now - self._time > _PAUSE_SECONDS:
            # A line that ends in a colon announces what follows, however long that takes.
            last_line = self._earlier[self._earlier.rfind("\n", 0, -1) + 1 :]
            self._unpaused = len(last_line) if readable(last_line).endswith(":") else 0
        self._block, self._time = block, now
        self._clear_until.clear()

    def may_hold(self, sieve: Sieve, place: int) -> bool:
        """Whether a line above matches. In a flood of errors, each line is searched only once."""
        start = self._clear_until.get(sieve)
        near = start is not None and place - _KEPT < start <= place
        if sieve.matches(self._block[start:place] if near else self._above(place)):
            return True
        self._clear_until[sieve] = place
        return False

    def since_pause(self, place: int) -> str:
        """What was printed in one go with the line, and after the last training step."""
        above = self._above(place)
        return _after_steps(above[max(0, len(above) - self._unpaused - place) :], 1)

    def since_step(self, place: int) -> str:
        """What was printed after the last training step."""
        return _after_steps(self._above(place), 1)

    def is_outlived(self, line: str, steps: int) -> bool:
        """Whether the log is known to show that many steps after the line."""
        above = self._above(None)
        recent = _after_steps(above, steps)
        return len(recent) < len(above) and not any(line in readable(each) for each in recent.split("\n"))

    def _above(self, place: int | None) -> str:
        end = len(self._block) if place is None else place
        if end >= _KEPT:
            return self._block[end - _KEPT : end]
        return (self._earlier + self._block[:end])[-_KEPT:]


def _after_steps(text: str, count: int) -> str:
    """What follows the step that is `count` from the end; all of the text if it has fewer steps."""
    for start, end in _step_sieve().spans(text, backwards=True):
        line = readable(text[start:end])
        if parse(line) and not has_title(line):
            count -= 1
            if not count:
                return text[end + 1 :]
    return text


@cache
def _step_sieve() -> Sieve:
    return Sieve(hints())
