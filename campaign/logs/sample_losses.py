"""Passes over losses that stand in a sample of several lines, which no single line gives away."""

import math

from campaign.logs.own_words import begins_a_sample
from campaign.logs.steps import Reading

_LENGTH = 4096  # characters after a sample's heading, within which a line may be part of it
# How many readings in a row may be taken for a sample's. Missing real steps would look like a hang.
_MOST_FINITE, _MOST_NOT_FINITE = 1, 5
_MOST_NAMES = 64


class SampleFilter:
    """Takes a loss for quoted if it stands under a sample's heading and is out of sequence."""

    def __init__(self) -> None:
        self._last: dict[str, Reading] = {}  # by the name of the loss
        self._stride = 1  # the most steps between two lines of one name
        self._text = ""  # the end of what earlier blocks held after the last reading
        self._passed_over = 0  # since then

    def is_quoted(self, reading: Reading, block: str, start: int, end: int) -> bool:
        """`block[start:end]` lies between the last reading, or the block's start, and this one."""
        if reading.loss is None:
            return False
        last = self._last.get(reading.name)
        if self._last and not (last and self._follows(last, reading)):
            most = _MOST_FINITE if math.isfinite(reading.loss) else _MOST_NOT_FINITE
            if self._passed_over < most and begins_a_sample(self._text_until(block, start, end)):
                self._passed_over += 1
                return True
        if last and last.step is not None and reading.step is not None:
            self._stride = max(self._stride, reading.step - last.step)
        if last or len(self._last) < _MOST_NAMES:
            self._last[reading.name] = reading
        return False

    def saw_reading(self) -> None:
        self._text, self._passed_over = "", 0

    def saw_rest(self, block: str, start: int) -> None:
        """A block holds no reading after `start`."""
        self._text = self._text_until(block, start, len(block))

    def _text_until(self, block: str, start: int, end: int) -> str:
        return (self._text + block[max(start, end - _LENGTH) : end])[-_LENGTH:]

    def _follows(self, last: Reading, reading: Reading) -> bool:
        if (reading.grad_norm is None) != (last.grad_norm is None):
            return False
        if reading.step is None or last.step is None:
            return reading.step is last.step
        return last.step <= reading.step <= last.step + 10 * self._stride
