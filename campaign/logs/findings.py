"""Keeps the log's recognised lines until training outlives them.

An error is outlived once training has gone on after it: it then cannot be what ended the run.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from campaign.logs.kinds import Kind
from campaign.logs.origin import Origin
from campaign.logs.table import Rule

# One step after an error may be another rank's, printed late. Two show that training went on.
OUTLIVED_AFTER = 2

_MAX_FINDINGS = 20_000
_MAX_PER_RULE_WHEN_FULL = 16
_QUOTE_LENGTH = 400


@dataclass(slots=True)
class Finding:
    """A log line that matched a signature, with who printed it and whom it names."""

    kind: Kind
    rule: Rule
    line: str
    message: str  # the line without its labels
    origin: Origin
    named: tuple[Origin, ...] = ()  # the culprits or peers in the message itself
    status: int | None = None  # of an exit; minus the number of a signal
    tentative: bool = False  # a warning, or an error that the program says it handles
    fatal: bool = False  # the end of a traceback, or a launcher's word
    traced: bool = False  # an exception under its traceback, or under C++'s "terminate called"
    bare: bool = False  # an exception's name and message with nothing before or above them
    in_sample: bool = False  # below the title of a generated sample or a prompt, and perhaps part of it
    copies: int = 0  # how many processes the line stands for, where a launcher folds their output
    position: int = 0  # its order among the findings
    age: int = 0  # training steps logged since
    time: float = 0  # when it was last seen

    def __deepcopy__(self, memo: object) -> "Finding":
        return replace(self)  # its fields are immutable


def quote(text: str, focus: int = 0) -> str:
    """The text, cut to a readable length around `focus`."""
    start = focus - _QUOTE_LENGTH // 4 if len(text) > _QUOTE_LENGTH and focus > _QUOTE_LENGTH // 2 else 0
    cut = text[start : start + _QUOTE_LENGTH]
    return ("..." if start else "") + " ".join(cut.split()) + ("..." if text[start + _QUOTE_LENGTH :] else "")


class Findings:
    """Keeps the first of each message from each origin, in bounded memory."""

    def __init__(self) -> None:
        self.incomplete = False  # some were dropped, so a host's silence proves nothing
        self.position = 0
        self.now = 0.0
        self.outlived: dict[Rule, float] = {}  # when the last of each was seen
        self._kept: dict[object, Finding] = {}
        self._per_rule: Counter[Rule] = Counter()
        self._in_samples: dict[Rule, bool] = {}

    def add(self, finding: Finding) -> Finding:
        """Keep the finding, or return the earlier one that it repeats."""
        self.position += 1
        finding.position, finding.time = self.position, self.now
        self._in_samples[finding.rule] = finding.in_sample
        key = (
            finding.rule,
            finding.kind,
            finding.origin,
            finding.named,
            finding.status,
            finding.tentative,
            finding.fatal,
            finding.traced,
            finding.in_sample,
            finding.copies,
        )
        earlier = self._kept.get(key)
        if earlier and not earlier.age:
            earlier.time = self.now
            return earlier
        if len(self._kept) >= _MAX_FINDINGS and self._per_rule[finding.rule] >= _MAX_PER_RULE_WHEN_FULL:
            self.incomplete = True
        else:
            self._kept[key] = finding
            self._per_rule[finding.rule] += 1
        return finding

    def mark_incomplete(self) -> None:
        """Lines were skipped, so a host that seems to have said nothing may have."""
        self.incomplete = bool(self._kept)

    def step(self) -> None:
        """Count a training step, and forget the findings that enough steps have followed."""
        if not self._kept:
            return
        for finding in self._kept.values():
            finding.age += 1
        self._forget(lambda finding: finding.age >= OUTLIVED_AFTER)

    def outlive(self, before: float) -> None:
        """Forget the findings last seen before that time."""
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

    def last_in_sample(self, rule: Rule) -> bool:
        """Whether the message was below the title of a sample when it was last seen."""
        return self._in_samples.get(rule, False)

    def in_order(self) -> list[Finding]:
        return sorted(self._kept.values(), key=lambda finding: finding.position)
