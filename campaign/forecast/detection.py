"""How long a failure goes unnoticed, found by asking the real watchdog."""

import math
from typing import Literal

from campaign.forecast.assumptions import Assumptions, Symptom
from campaign.policy.hang_attribution import RankState
from campaign.policy.watchdog import Watchdog
from campaign.spec.stage import Stage

INSPECT_SECONDS = 5  # between two of the supervisor's inspections of the ranks

Phase = Literal["start", "step", "save"]  # in which a hang begins


class DetectionDelay:
    """Gives the time from a failure to its detection, for each symptom. The watchdog's answers are cached."""

    def __init__(self, stage: Stage, given: Assumptions) -> None:
        self._stage, self._given = stage, given
        self._known: dict[tuple[Symptom, Phase], float] = {}

    def delay(self, symptom: Symptom, after: float, in_save: bool = False) -> float:
        """For a failure `after` seconds into an attempt; infinite if the stage has turned that watch off."""
        if symptom == "exit":
            return 0
        if symptom == "silence":
            return self._stage.watchdog.node or math.inf
        phase: Phase = "start" if after < self._given.restart else "save" if in_save else "step"
        if (symptom, phase) not in self._known:
            self._known[symptom, phase] = self._hang(symptom, phase)
        waited = self._known[symptom, phase]
        return max(0, waited - after) if phase == "start" else waited

    def _hang(self, symptom: Symptom, phase: Phase) -> float:
        """Seconds to the verdict from the last step, or else from the launch."""
        given = self._given
        watchdog = Watchdog(self._stage.watchdog, longest_pause=given.step + given.save, expects_steps=True)
        if phase != "start":
            watchdog.saw_step(-given.step, 1)
            watchdog.saw_checkpoint(0)
            watchdog.saw_step(0, 2)
        if phase == "save":
            watchdog.saw_phase("save")
        now = watchdog.seconds_left(0)
        while math.isfinite(now) and not watchdog.verdict(now, _ranks(symptom, now)):
            now += INSPECT_SECONDS
        return now


def _ranks(symptom: Symptom, seconds: float) -> list[RankState]:
    """As the hook reports them so long into a hang. On a device the victims spin while they wait."""
    culprit = RankState("culprit", "0", busy=symptom != "stall", still=0 if symptom == "loop" else seconds)
    return [culprit, RankState("victim", "1", waiting=True, busy=True, still=seconds)]
