"""What an attempt's trainer has told of itself through the trainer protocol."""

import math
from dataclasses import dataclass, field

from campaign.base import clock
from campaign.logs.progress import Reading
from campaign.node.trainer.metrics import numbers_in
from campaign.node.trainer.protocol import HelloReport, RejectedReport, TrainerReport

LOG_LAG_SECONDS = 2  # after the end of training, for which the log still shows its last steps
_MOST_METRICS = 200
_MOST_ORIGINS = 1000


@dataclass
class TrainerState:
    """`take` runs on the heartbeat server's thread. Others only read, so containers are replaced whole."""

    name: str | None = None  # of the adapter or library that speaks; None while nothing has
    can: frozenset[str] = frozenset()
    withdrawn: frozenset[str] = frozenset()  # what it cannot do after all, whatever it says later
    run: int = 1  # counts the trainings of the attempt
    resumed_at: int | None = None  # the step at which the first of them began
    mirror_step: int | None = None  # the same, if it came from the mirror
    counts: bool = False  # it counts the updates of the script's own loop, and knows no total
    total: int | None = None
    step: int | None = None
    imported: tuple[str, ...] = ()  # modules that a warm parent could preload for it
    phase: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each
    stalls: tuple[float, ...] = ()  # seconds, one for each save
    leaving: bool = False  # it has saved, and leaves as asked
    finished_at: float | None = None
    aside: str | None = None  # why the adapter does nothing more
    warnings: dict[str, str] = field(default_factory=dict)  # by topic; empty if it holds no more
    has_norms: bool = False  # the last finite step came with its gradient norm
    not_finite_since: int | None = None  # the first of the latest steps in a row with such a loss or norm
    origins: tuple[tuple[int, str], ...] = ()  # each step and host at which a value went bad by itself
    rejected: RejectedReport | None = None
    storage_wait_at: float = -math.inf

    @property
    def reports_steps(self) -> bool:
        return "steps" in self.can and self.aside is None

    @property
    def replaces_the_log(self) -> bool:
        """Whether steps in the log are to be passed over. A later program's are read again."""
        ended = self.finished_at is not None and clock.monotonic() - self.finished_at > LOG_LAG_SECONDS
        return self.reports_steps and not ended

    @property
    def was_cut_short(self) -> bool:
        """Whether it is known that training did not reach its end, whatever the script went on to do."""
        if self.leaving:
            return True
        tells_its_end = {"steps", "resume"} <= self.can and self.aside is None
        return tells_its_end and self.finished_at is None and (self.step or 0) != self.total

    def take(self, report: TrainerReport) -> list[Reading]:
        """Returns the steps that it tells of."""
        if report["kind"] == "hello":
            self._greet(report)
        elif report["kind"] == "steps":
            return [self._reading(int(step), _real(loss), _real(norm)) for step, loss, norm in report["rows"]]
        elif report["kind"] == "metrics":
            values = numbers_in(report["values"])
            self.metrics = dict(list((self.metrics | values).items())[-_MOST_METRICS:])
            if "reward" in values and self.reports_steps and self.step is not None:
                return [Reading(self.step, reward=values["reward"])]
        elif report["kind"] == "phase":
            self.phase = report["name"] and str(report["name"])
        elif report["kind"] == "saved":
            self.stalls += (float(report["stall"]),)
        elif report["kind"] == "total":
            self.total = int(report["step"])
        elif report["kind"] == "leaving":
            self.leaving = True
        elif report["kind"] == "finished":
            self.finished_at, self.phase = clock.monotonic(), None
            if self.reports_steps and report["step"] != self.step:  # it had resumed at its last step
                return [self._reading(int(report["step"]), None, None)]
        elif report["kind"] == "aside":
            self.aside, self.phase = str(report["why"]), None
        elif report["kind"] == "warning":
            self.warnings = self.warnings | {str(report["topic"])[:40]: str(report["text"])}
        elif report["kind"] == "not-finite":
            self.origins = (*self.origins, (int(report["step"]), str(report["host"])))[:_MOST_ORIGINS]
        elif report["kind"] == "rejected":
            self.rejected = report
        elif report["kind"] == "storage-wait":
            self.storage_wait_at = clock.monotonic()
        return []

    def _greet(self, hello: HelloReport) -> None:
        """The parts of one library may each say what they can do."""
        name, run, can = str(hello["name"]), int(hello.get("run", 1)), frozenset(hello["can"])
        if (name, run) != (self.name, self.run):
            self.can = self.withdrawn = frozenset()
            self.finished_at, self.aside, self.counts = None, None, False
        if "step" in hello and run == 1 and self.resumed_at is None:
            self.resumed_at = int(hello["step"])
            self.mirror_step = self.resumed_at if hello.get("from_mirror") else None
        self.total = hello.get("total", self.total)
        self.counts = hello.get("counts", self.counts)
        self.imported = tuple(hello.get("imported", self.imported))
        self.name, self.run, self.can = name, run, self.can | can
        self.withdraw(*hello.get("cannot", ()))

    def withdraw(self, *capabilities: str) -> None:
        self.withdrawn = self.withdrawn.union(capabilities)
        self.can -= self.withdrawn

    def _reading(self, step: int, loss: float | None, norm: float | None) -> Reading:
        self.step = step
        values = [value for value in (loss, norm) if value is not None]
        if not all(map(math.isfinite, values)):
            self.not_finite_since = self.not_finite_since or step
        elif values:
            self.not_finite_since, self.has_norms = None, norm is not None
        return Reading(step, loss, norm, self.total, name=f"training {self.run}" if self.run > 1 else "")


def _real(value: float | None) -> float | None:
    return None if value is None else float(value)
