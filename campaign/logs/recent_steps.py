"""Follows the last training steps in a log, to tell whether training went on and whether it ended in NaN."""

import math
from functools import cache

from campaign.logs.findings import OUTLIVED_AFTER, quote
from campaign.logs.lines import Sieve
from campaign.logs.steps import LOSS_HINT, hints, parse


class RecentSteps:
    """The last few steps. Reads each block from its end, so most steps are never parsed."""

    def __init__(self) -> None:
        self.last_step: str | None = None  # the line
        self._nan_loss: str | None = None  # the last line with a loss, if that is NaN or infinite
        self._recent: list[tuple[object, bool]] = []  # the last few steps, and whether each norm is NaN

    @property
    def diverged(self) -> str | None:
        """The line that shows a divergence, if any. One NaN gradient is routine under loss scaling."""
        stuck = sum(nan for _, nan in self._recent) > OUTLIVED_AFTER
        return self._nan_loss or (self.last_step if stuck else None)

    def read(self, block: str) -> int:
        """How many new steps the block holds; exact up to OUTLIVED_AFTER."""
        steps, losses = _sieves()
        marks: list[tuple[object, bool]] = []
        for line in steps.lines(block, backwards=True):
            if not (parsed := parse(line)):
                continue
            reading = parsed.reading
            mark = repr(reading.loss) if reading.step is None else reading.step
            if not marks:
                self.last_step = quote(line)
            if not marks or mark != marks[-1][0]:
                marks.append((mark, math.isnan(reading.grad_norm or 0.0)))
            if len(marks) > OUTLIVED_AFTER:
                break
        if not marks:
            return 0
        for line in losses.lines(block, backwards=True):
            if (parsed := parse(line)) and parsed.reading.loss is not None:
                loss, grad_norm = parsed.reading.loss, parsed.reading.grad_norm or 0.0
                hidden = loss == 0 and math.isnan(grad_norm)  # HF's Trainer logs a NaN loss as 0
                self._nan_loss = quote(line) if hidden or not math.isfinite(loss) else None
                break
        repeated = bool(self._recent) and marks[-1][0] == self._recent[0][0]
        self._recent = (marks + self._recent[repeated:])[: OUTLIVED_AFTER + 1]
        return min(len(marks) - repeated, OUTLIVED_AFTER)


@cache
def _sieves() -> tuple[Sieve, Sieve]:
    return Sieve(hints()), Sieve([LOSS_HINT])
