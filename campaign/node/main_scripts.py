"""Which ranks are on their way out: their main script has ended well, and Python is shutting down."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from campaign.node.messages import MainScriptState

WRAPPER_SECONDS = 5  # that a shell or torchrun may take to exit after its trainer has


class MainScript:
    """A Python that a rank's command started by itself or through torchrun, and no trainer did."""

    def __init__(self, state: MainScriptState) -> None:
        self.rank, self.program = state["rank"], state["program"]
        self.exiting = False
        self.met_at = time.monotonic()
        self.gone_at: float | None = self.met_at  # None while it is connected


class MainScripts:
    """Those of the running attempt, by pid. Only the agent's main thread uses this."""

    def __init__(self) -> None:
        self._attempt_id = ""
        self._scripts: dict[int, MainScript] = {}

    def take(self, attempt_id: str, pid: int, state: MainScriptState, stays_connected: bool) -> None:
        if attempt_id != self._attempt_id:
            self._attempt_id, self._scripts = attempt_id, {}
        script = self._scripts.setdefault(pid, MainScript(state))
        script.program = state["program"]
        script.exiting |= state["exiting"]
        if stays_connected:
            script.gone_at = None

    def leave(self, pid: int) -> None:
        if script := self._scripts.get(pid):
            script.gone_at = time.monotonic()

    def exiting(self, attempt_id: str, ended_within: float = 0) -> dict[int, str]:
        """The ranks whose latest scripts are all on their way out, each with its program's name.

        One of a rank's scripts has to be running still, or to have gone only so many seconds ago.
        """
        if attempt_id != self._attempt_id:
            return {}
        found, since = {}, time.monotonic() - ended_within
        for rank in {script.rank for script in self._scripts.values() if script.exiting}:
            own = [script for script in self._scripts.values() if script.rank == rank]
            last_met = max(script.met_at for script in own)
            # One that has died without a word counts against the rank, even if another has run since.
            latest = [s for s in own if s.gone_at is None or s.gone_at >= last_met or not s.exiting]
            is_recent = any(script.gone_at is None or script.gone_at > since for script in latest)
            if is_recent and all(script.exiting for script in latest):
                found[rank] = latest[-1].program
        return found
