"""What the doctor has seen, and the result of one check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from campaign.doctor.reports import Phase, RankReport
from campaign.journal.history import AttemptRecord
from campaign.spec.stage import Stage

MOST_LOG_LINES = 6


@dataclass(frozen=True)
class CheckResult:
    """`blocked`: an earlier failure kept it from being tried. `impossible`: there is nothing to try it on."""

    name: str
    outcome: Literal["ok", "failed", "blocked", "impossible"]
    detail: str = ""  # why it failed, or was not tried
    figure: str = ""  # what was measured
    next_step: str = ""
    log: Sequence[str] = ()


@dataclass(frozen=True)
class Check:
    """A check's name, and the ways in which it can end."""

    name: str

    def ok(self, figure: str = "") -> CheckResult:
        return CheckResult(self.name, "ok", figure=figure)

    def failed(self, detail: str, next_step: str, log: Sequence[str] = (), figure: str = "") -> CheckResult:
        return CheckResult(self.name, "failed", detail, figure, next_step, log[:MOST_LOG_LINES])

    def blocked(self, why: str = "the jobs did not get that far") -> CheckResult:
        return CheckResult(self.name, "blocked", why)

    def impossible(self, why: str) -> CheckResult:
        return CheckResult(self.name, "impossible", why)


@dataclass(frozen=True)
class Examination:
    """What the journal and the ranks have recorded."""

    stage: Stage  # as first declared
    attempts: Sequence[AttemptRecord]
    reports: Sequence[RankReport]  # by attempt and rank
    virtual_environment: str | None = None  # the user's, if the ranks should run in it
    min_bandwidth: float = 0
    output: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by attempt, of its last phase

    def ranks(self, phase: Phase) -> list[RankReport]:
        """The reports of the first attempt in that phase."""
        first = next((report["attempt"] for report in self.reports if report["phase"] == phase), None)
        return [report for report in self.reports if report["attempt"] == first]

    def attempt(self, report: RankReport, later: int = 0) -> AttemptRecord | None:
        """The report's attempt, or one after it."""
        return next((each for each in self.attempts if each.number == report["attempt"] + later), None)

    def why_it_ended(self, ranks: Sequence[RankReport]) -> tuple[str, list[str]]:
        """The reason for which these ranks' attempt ended, and the log lines that show it."""
        attempt = self.attempt(ranks[0])
        errors = [
            f"rank {rank['rank']} on {rank['host']}: {rank['error']}" for rank in ranks if "error" in rank
        ]
        printed = self.output.get(ranks[0]["attempt"], ())
        reason = (attempt and attempt.reason) or "it had not finished in time"
        return reason, list(
            dict.fromkeys([*printed[:3], *errors[:1], *(attempt.evidence if attempt else ())])
        )
