"""How long a failure goes unnoticed, found by asking the real watchdog."""

import math

from campaign.forecast.assumptions import Assumptions, Symptom
from campaign.policy.hang_attribution import RankState
from campaign.policy.watchdog import Watchdog
from campaign.spec.stage import Stage

INSPECT_SECONDS = 5  # between two of the supervisor's inspections of the ranks


class DetectionDelay:
    """Gives the time from a failure to its detection, for each symptom. The watchdog's answers are cached."""

    def __init__(self, stage: Stage, given: Assumptions) -> None:
        self._stage, self._given = stage, given
        self._known: dict[tuple[Symptom, bool], float] = {}

    def delay(self, symptom: Symptom, after: float) -> float:
        """For a failure `after` seconds into an attempt; infinite if the stage has turned that watch off."""
        if symptom == "exit":
            return 0
        if symptom == "silence":
            return self._stage.watchdog.node or math.inf
        training = after >= self._given.restart
        if (symptom, training) not in self._known:
            self._known[symptom, training] = self._hang(symptom == "spin", training)
        waited = self._known[symptom, training]
        return waited if training else max(0, waited - after)

    def _hang(self, busy: bool, training: bool) -> float:
        """Seconds to the verdict from the last step, or else from the launch."""
        given = self._given
        watchdog = Watchdog(self._stage.watchdog, longest_pause=given.step + given.save, expects_steps=True)
        if training:
            watchdog.saw_step(-given.step, 1)
            watchdog.saw_checkpoint(0)
            watchdog.saw_step(0, 2)
        ranks = [RankState("culprit", "0", busy=busy), RankState("victim", "1", waiting=True)]
        now = watchdog.seconds_left(0)
        while math.isfinite(now) and not watchdog.verdict(now, ranks):
            now += INSPECT_SECONDS
        return now
