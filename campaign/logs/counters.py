"""Counters that may be the step but are not called so: a bare `500/20000`, `batch 40`, `it=7`.

They are read only beside a training loss. A date, a rank or a batch size looks just the same, and a step that
never changes looks like a hang. So such a counter numbers a line only while it is seen to move.
"""

import re
from typing import NamedTuple

COPIES_SECONDS = 5  # within which other ranks repeat a step's line

COUNT = r"\d{1,3}(?:,\d{3}){1,3}(?!\d)|\d{1,12}"
_ENDS = r"(?![\w%/]|[.:-]\d|[ ,]+\d\d?:\d\d| ?(?:[kKMGT]i?B|m?s|files?|shards?|tokens|correct|GPUs?)\b)"
_FRACTION = re.compile(rf"(?<![\w/.,-])(?<!\d:)(?P<step>{COUNT}) ?/ *(?P<total>{COUNT}){_ENDS}")
_NAMED = re.compile(
    r"(?i)(?<![\w/.-])(?:(?P<vague>(?:mini_?)?batch(?:es)?|(?:num|n|total)_(?:step|iter|update)s?)"
    r"|(?:batch|step|iter)_(?:idx|id|num|no|count)|it|itr|iters|iterations|updates?|upd"
    r"|(?:g|_|(?:cur|curr|opt|update|grad|completed)_)(?:step|iter)s?)"
    rf"""["']? *+[:=#]? *+\[? *+(?P<step>{COUNT})(?: ?(?:/|of) *(?P<total>{COUNT}))?{_ENDS}"""
)
_LAST_WORD = re.compile(r"([A-Za-z][\w.]*)([^A-Za-z]*)$")
_LOG_LEVEL = re.compile(r"INFO|DEBUG|NOTICE|WARN(?:ING)?|(?i:train(?:ing)?|progress)")
_EPOCH = re.compile(r"(?i)(?:\bep(?:och)?(?:\(train\))?|\btrain:)\W{0,4}\d+(?:/\d+)?\W+$")
_CLOSES_LABEL = re.compile(r"[\])|]|\s-\s")
_COUNTS_EPOCHS = re.compile(r"(?i)\bep(?:ochs?)?(?:\(train\))?\W*$")
_LONGEST_MONTH = 31


class Counter(NamedTuple):
    step: int
    total: int | None
    vague: bool = False  # its name may as well be that of a size
    per_epoch: bool = False  # the total is not the run's


def find_counter(line: str, loss_at: int) -> Counter | None:
    """One with a name of its own, or else the first fraction before the loss that no other word claims."""
    if named := _NAMED.search(line):
        total = read_count(named["total"]) if named["total"] else None
        return Counter(read_count(named["step"]), total, vague=bool(named["vague"]) and not total)
    for fraction in _FRACTION.finditer(line, 0, loss_at) if "/" in line else ():
        step, total = read_count(fraction["step"]), read_count(fraction["total"])
        before = line[max(0, fraction.start() - 80) : fraction.start()]
        if step > total or _COUNTS_EPOCHS.search(before):
            continue
        if _EPOCH.search(before):
            return Counter(step, total, per_epoch=True)
        word = _LAST_WORD.search(before)
        if not word or _LOG_LEVEL.fullmatch(word[1]) or _CLOSES_LABEL.search(word[2]):
            return Counter(step, total)
    return None


def read_count(text: str) -> int:
    return int(text.replace(",", ""))


class CounterFollower:
    """Decides, line by line, whether a counter is believed. One that starts over is counted on."""

    def __init__(self) -> None:
        self._last: Counter | None = None
        self._loss: float | None = None
        self._since = 0.0
        self._has_risen = False
        self._earlier = 0  # steps of the epochs that have ended

    def believe(self, counter: Counter, loss: float | None, now: float) -> Counter | None:
        """The step and total to number this line with, if any."""
        last = self._last
        if last and counter == last:
            is_copy = (self._has_risen or loss == self._loss) and now - self._since <= COPIES_SECONDS
            if not is_copy:
                return None
        else:
            if last and counter.total == last.total:
                self._has_risen |= counter.step > last.step
                length = last.total or last.step
                if counter.step < last.step / 2 and last.step >= length / 2:  # more than a slower rank's line
                    self._earlier += length
            self._last, self._loss, self._since = counter, loss, now
        if self._earlier:
            total = counter.total and self._earlier + counter.total
            return Counter(self._earlier + counter.step, total, per_epoch=True)
        if self._has_risen:
            return counter
        if counter.vague or counter.step == counter.total:
            return None
        may_be_rank_or_date = not counter.step or (counter.total or 0) <= _LONGEST_MONTH
        return counter._replace(total=None) if may_be_rank_or_date else counter
