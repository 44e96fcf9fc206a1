"""Takes one attempt's readings to the guard, and keeps what it says until the job acts on it."""

from collections.abc import Collection, Mapping
from typing import Any

from campaign.guard.named import NamedLosses
from campaign.guard.numbering import CommonSteps, Numbering
from campaign.guard.verdict import GuardVerdict
from campaign.logs.steps import Reading
from campaign.spec.stage import GuardSettings


class LossFollower:
    """Stops at a rollback verdict, unless that is for a moderate rise and `accept_rise` overrules it."""

    def __init__(
        self, settings: GuardSettings, snapshot: Mapping[str, Any] | None, resumed_from: int
    ) -> None:
        self.guard = NamedLosses(settings, snapshot)
        self.guard.rewind(resumed_from)
        self.numbering = Numbering(resumed_from)
        self.step = resumed_from  # of the last reading
        self.notices: list[GuardVerdict] = []  # rides and warnings that have not been recorded
        self.divergence: GuardVerdict | None = None
        self._steps = CommonSteps()
        self._backlog: list[tuple[Reading, int]] = []  # what came after a verdict that may be overruled

    def take(self, reading: Reading, newest_checkpoint: int) -> None:
        if self.divergence:
            if self.divergence.rise == "moderate":
                self._backlog.append((reading, newest_checkpoint))
            return
        logged = reading.step
        if logged is not None and reading.loss is not None:
            logged = self._steps.take(reading.name, logged)
        self.step = self.numbering.take(logged, newest_checkpoint)
        self._keep(
            self.guard.observe(self.step, reading.loss, reading.grad_norm, reading.reward, reading.name)
        )

    def _keep(self, verdict: GuardVerdict | None) -> None:
        if verdict and verdict.action == "rollback":
            self.divergence = verdict
        elif verdict:
            self.notices.append(verdict)

    def should_accept_rise(self, checkpoints: Collection[int]) -> bool:
        """Whether the verdict is for a moderate rise, and none of these checkpoints is from before it."""
        if not self.divergence or self.divergence.rise != "moderate":
            return False
        trusted = self.divergence.to_step or 0
        if not self.numbering.agrees(max(checkpoints, default=0)):
            trusted = self.numbering.checkpoint_before(trusted)
        return not any(0 < step <= trusted for step in checkpoints)

    def accept_rise(self) -> None:
        """Turn the verdict into a warning, and judge the readings that have come since."""
        assert self.divergence
        reason = f"{self.divergence.reason} No checkpoint is from before that, so training goes on."
        self.notices.append(GuardVerdict(self.divergence.step, "warn", None, reason, accepted=True))
        self.guard.accept()
        backlog, self._backlog, self.divergence = self._backlog, [], None
        for reading, newest_checkpoint in backlog:
            self.take(reading, newest_checkpoint)

    def finish(self, complete: bool, checkpoints: Collection[int]) -> None:
        """The ranks are gone, and these are all the checkpoints that there will be."""
        while True:
            self._keep(self.guard.finish(complete))
            if not self.should_accept_rise(checkpoints):
                return
            self.accept_rise()
