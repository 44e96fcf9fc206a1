"""Follows the last training steps in a log, to tell whether training went on and whether it ended in NaN."""

import math
import re
from functools import cache

from campaign.logs.findings import OUTLIVED_AFTER, quote
from campaign.logs.labels import split_labels
from campaign.logs.lines import Sieve, readable
from campaign.logs.origin import HostMap
from campaign.logs.preceding import PrecedingText
from campaign.logs.quotes import is_quoted
from campaign.logs.samples import is_below_title
from campaign.logs.steps import LOSS_HINT, hints, parse

_KEY = re.compile(r"""["'][\w/.]* ?$""")  # the start of a dictionary's key, which is no quotation


class RecentSteps:
    """The last few steps. Reads each block from its end, so most steps are never parsed."""

    def __init__(self, preceding: PrecedingText, host_map: HostMap) -> None:
        self._preceding, self._host_map = preceding, host_map
        self.last_step: str | None = None  # the line
        self._nan_loss: str | None = None  # the last line with a loss, if that is NaN or infinite
        self._recent: list[tuple[object, bool]] = []  # the last few steps, and whether each norm is NaN

    @property
    def diverged(self) -> str | None:
        """The line that shows a divergence, if any. One NaN gradient is routine under loss scaling."""
        stuck = sum(nan for _, nan in self._recent) > OUTLIVED_AFTER
        return self._nan_loss or (self.last_step if stuck else None)

    def read(self, block: str, offset: int) -> int:
        """How many new steps these lines hold; exact up to OUTLIVED_AFTER.

        They start at `offset` in the block that `preceding` has.
        """
        steps, losses = _sieves()
        marks: list[tuple[object, bool]] = []
        for line in steps.lines(block, backwards=True):
            if not (parsed := parse(line)):
                continue
            reading = parsed.reading
            if reading.step is None and reading.loss is None:
                continue
            mark = repr(reading.loss) if reading.step is None else reading.step
            if not marks:
                self.last_step = quote(line)
            if not marks or mark != marks[-1][0]:
                marks.append((mark, math.isnan(reading.grad_norm or 0.0)))
            if len(marks) > OUTLIVED_AFTER:
                break
        if not marks:
            return 0
        for start, end in losses.spans(block, backwards=True):
            line = readable(block[start:end])
            if (parsed := parse(line)) and parsed.reading.loss is not None:
                loss, grad_norm = parsed.reading.loss, parsed.reading.grad_norm or 0.0
                hidden = loss == 0 and math.isnan(grad_norm)  # HF's Trainer logs a NaN loss as 0
                nan = hidden or not math.isfinite(loss)
                if nan and self._is_sample_text(line, offset + start):
                    continue
                self._nan_loss = quote(line) if nan else None
                break
        repeated = bool(self._recent) and marks[-1][0] == self._recent[0][0]
        self._recent = (marks + self._recent[repeated:])[: OUTLIVED_AFTER + 1]
        return min(len(marks) - repeated, OUTLIVED_AFTER)

    def _is_sample_text(self, line: str, start: int) -> bool:
        label, body = split_labels(line, self._host_map)
        position = max(0, body.lower().rfind("loss"))
        is_key = _KEY.search(body, 0, position)
        quoted = is_quoted(body, is_key.start() if is_key else position)
        return quoted or is_below_title(self._preceding, start, label, body, self._host_map)


@cache
def _sieves() -> tuple[Sieve, Sieve]:
    return Sieve(hints()), Sieve([LOSS_HINT])
