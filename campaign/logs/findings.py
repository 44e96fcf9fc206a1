"""The recognised lines that training has not outlived."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from campaign.logs.lines import Sieve
from campaign.logs.origin import Origin
from campaign.logs.steps import HINTS, LOSS_HINT, parse
from campaign.logs.table import Kind, Rule

# One step after an error may be another rank's, printed late. Two show that training went on.
OUTLIVED_AFTER = 2

_MOST_FINDINGS = 20_000
_MOST_PER_RULE_WHEN_FULL = 16
_QUOTE = 400


@dataclass(slots=True)
class Finding:
    kind: Kind
    rule: Rule
    line: str
    message: str  # the line without its labels
    origin: Origin
    named: tuple[Origin, ...] = ()  # the culprits or peers in the message itself
    status: int | None = None  # of an exit; minus the number of a signal
    tentative: bool = False  # a warning, or an error that the program says it handles
    fatal: bool = False  # the end of a traceback, or a launcher's word
    position: int = 0
    age: int = 0  # steps since
    time: float = 0  # when it was last seen

    def __deepcopy__(self, memo: object) -> "Finding":
        return replace(self)  # its fields are immutable


def quote(text: str, focus: int = 0) -> str:
    """The text, cut to a readable length around `focus`."""
    start = focus - _QUOTE // 4 if len(text) > _QUOTE and focus > _QUOTE // 2 else 0
    cut = text[start : start + _QUOTE]
    return ("..." if start else "") + " ".join(cut.split()) + ("..." if text[start + _QUOTE :] else "")


class Findings:
    """Keeps the first of each message from each origin, in bounded memory."""

    def __init__(self) -> None:
        self.incomplete = False  # some were dropped, so a host's silence proves nothing
        self.position = 0
        self.now = 0.0
        self.outlived: dict[Rule, float] = {}  # when the last of each was seen
        self._kept: dict[object, Finding] = {}
        self._per_rule: Counter[Rule] = Counter()

    def add(self, finding: Finding) -> Finding:
        """Returns the finding that stands for this one."""
        self.position += 1
        finding.position, finding.time = self.position, self.now
        key = (
            finding.rule,
            finding.kind,
            finding.origin,
            finding.named,
            finding.status,
            finding.tentative,
            finding.fatal,
        )
        earlier = self._kept.get(key)
        if earlier and not earlier.age:
            earlier.time = self.now
            return earlier
        if len(self._kept) >= _MOST_FINDINGS and self._per_rule[finding.rule] >= _MOST_PER_RULE_WHEN_FULL:
            self.incomplete = True
        else:
            self._kept[key] = finding
            self._per_rule[finding.rule] += 1
        return finding

    def miss_some(self) -> None:
        self.incomplete = bool(self._kept)

    def step(self) -> None:
        if not self._kept:
            return
        for finding in self._kept.values():
            finding.age += 1
        self._forget(lambda finding: finding.age >= OUTLIVED_AFTER)

    def outlive(self, before: float) -> None:
        self._forget(lambda finding: finding.time < before)

    def _forget(self, is_old: Callable[[Finding], bool]) -> None:
        for key, finding in list(self._kept.items()):
            if is_old(finding):
                self.outlived[finding.rule] = max(finding.time, self.outlived.get(finding.rule, 0))
                del self._kept[key]
        self._per_rule = Counter(finding.rule for finding in self._kept.values())
        self.incomplete &= bool(self._kept)

    def holds(self, rule: Rule) -> bool:
        return rule in self._per_rule

    def in_order(self) -> list[Finding]:
        return sorted(self._kept.values(), key=lambda finding: finding.position)


class Trail:
    """The end of the trail of steps. Reads each block from its end, so most steps are never parsed."""

    def __init__(self) -> None:
        self.last_step: str | None = None  # the line
        self._lost_loss: str | None = None  # the last line with a loss, if that is NaN or infinite
        self._recent: list[tuple[object, bool]] = []  # the last few steps, and whether each norm is NaN

    @property
    def diverged(self) -> str | None:
        """The line that shows it. One NaN gradient is routine under loss scaling."""
        stuck = sum(nan for _, nan in self._recent) > OUTLIVED_AFTER
        return self._lost_loss or (self.last_step if stuck else None)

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
                self._lost_loss = quote(line) if hidden or not math.isfinite(loss) else None
                break
        repeated = bool(self._recent) and marks[-1][0] == self._recent[0][0]
        self._recent = (marks + self._recent[repeated:])[: OUTLIVED_AFTER + 1]
        return min(len(marks) - repeated, OUTLIVED_AFTER)


@cache
def _sieves() -> tuple[Sieve, Sieve]:
    return Sieve(HINTS), Sieve([LOSS_HINT])
