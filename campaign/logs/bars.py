"""Follows the progress bars of work other than training, such as an evaluation or an upload."""

import re

_AMOUNT = r"(\d{1,15}(?:\.\d{1,6})?) ?([kKMGTP]?)i?B?"
_FRACTION = re.compile(rf"(?<![\w/.:-]){_AMOUNT} ?(?:/| of ) ?{_AMOUNT}(?![\w/])")
_PERCENT = re.compile(r"(?<![\w.])(\d{1,3}(?:\.\d{1,6})?) ?%")
_COUNT = re.compile(r"(?<![\w.])(\d{1,12})it \[")  # tqdm, where the total is unknown
_WORK = re.compile(r"(?i)eval|validat|upload")
_NO_WORK = re.compile(r"(?i)wait|retr(?:y|ie[sd])|attempt|sleep|heartbeat|reconnect|poll")
_DIGITS = re.compile(r"[\d\s]+")
_NEARLY_DONE = 0.9  # a bar that is cleared at its end may never show 100%
_MOST_BARS = 1000


class BarFollower:
    """Counts the times that a bar has gone further than before. A bar that is only redrawn does not count."""

    def __init__(self) -> None:
        self.advances = 0
        self._furthest: dict[tuple[str, float | None], float] = {}  # by title and total

    def read(self, line: str) -> None:
        if not (found := _position(line)):
            return
        title, done, total = found
        bar = (_DIGITS.sub("", title), total)
        furthest = self._furthest.get(bar)
        if furthest is None:
            if len(self._furthest) >= _MOST_BARS:
                self.forget()
        elif done > furthest:
            self.advances += 1
        elif total is None or furthest < _NEARLY_DONE * total or done > furthest / 2:
            return  # redrawn, or a slower rank's; otherwise it is the next task or file
        self._furthest[bar] = done

    def forget(self) -> None:
        """Training has gone on, so the next bar starts from its beginning."""
        self._furthest.clear()


def _position(line: str) -> tuple[str, float, float | None] | None:
    """A bar's title, how far it has got, and its total."""
    drawn = line.find("%|")
    if drawn < 0 and not _WORK.search(line):
        return None
    fraction, percent = _FRACTION.search(line, max(0, drawn)), _PERCENT.search(line)
    first = min(filter(None, (fraction, percent, _COUNT.search(line))), key=re.Match.start, default=None)
    if first is None or _NO_WORK.search(title := line[: first.start()]):
        return None
    if fraction and (drawn >= 0 or first is fraction):
        return title, _amount(fraction[1], fraction[2]), _amount(fraction[3], fraction[4])
    return title, float(first[1]), 100 if first is percent else None


def _amount(number: str, prefix: str) -> float:
    return float(number) * 1000.0 ** " KMGTP".index(prefix.upper() or " ")
