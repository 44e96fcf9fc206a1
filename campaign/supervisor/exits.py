"""How each rank of an attempt ended, and the one exit code that stands for them all."""

import logging
import os
from collections.abc import Sequence

from campaign.base.disk import read_record
from campaign.base.errors import CampaignError
from campaign.policy.diagnose import NOT_FINISHED, RankExit
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt_reports import AttemptReports
from campaign.supervisor.launch_plan import LaunchPlan
from campaign.supervisor.launching import LauncherProcesses

log = logging.getLogger(__name__)


class RankExits:
    """Agents report the exits. Where one has been away, the shims' files and the launcher fill the gap."""

    def __init__(
        self, plan: LaunchPlan, agents: AgentPool, reports: AttemptReports, processes: LauncherProcesses
    ) -> None:
        self.unreadable = False  # at the last look, a shim's file may have been missed
        self._plan, self._agents, self._reports, self._processes = plan, agents, reports, processes
        self._from_files: dict[str, RankExit] = {}

    def so_far(self) -> list[RankExit]:
        """In the order in which they became known."""
        plan = self._plan
        exits = {ending.rank: ending for ending in self._reports.exits}
        if self._agents.hears_all(plan.hosts):
            return list(exits.values())
        self._read_files()
        for ending in self._from_files.values():
            exits.setdefault(ending.rank, ending)
        if self._agents.machine.virtual:  # each shim is a launch of its own
            for rank, status in enumerate(self._processes.statuses):
                if status is not None:
                    exits.setdefault(rank, RankExit(plan.hosts[rank // plan.per_node], rank, status))
        return list(exits.values())

    def _read_files(self) -> None:
        folder = self._plan.exits_folder
        try:
            for name in sorted(os.listdir(folder)):
                if (
                    name.endswith(".json")
                    and name not in self._from_files
                    and (record := read_record(folder / name))
                ):
                    self._from_files[name] = RankExit(
                        record["host"], record["rank"], record["status"], record["stderr"]
                    )
        except (OSError, CampaignError) as error:
            level = logging.DEBUG if self.unreadable else logging.WARNING
            log.log(level, "The ranks' exit files cannot be read for now: %s", error)
            self.unreadable = True
        else:
            self.unreadable = False

    def exit_code(self, exits: Sequence[RankExit]) -> int:
        """A launcher can exit with 0 although it lost a rank, so each rank has to have said so itself."""
        statuses = [ending.status for ending in exits]
        if len(exits) < self._plan.shims:
            statuses += [1 if status is None else status for status in self._processes.statuses]
            if self.unreadable or self._agents.hears_all(self._plan.hosts):
                statuses.append(1)
        worst = next((status for status in statuses if status not in (0, NOT_FINISHED)), max(statuses))
        return 128 - worst if worst < 0 else worst
