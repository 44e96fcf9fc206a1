"""How each rank of an attempt ended, and the one exit code that stands for them all."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from campaign.base.diagnosis import NOT_FINISHED
from campaign.base.disk import read_record
from campaign.base.errors import CampaignError
from campaign.policy.diagnose import RankExit
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt_reports import AttemptReports, HiddenFailure
from campaign.supervisor.launch_plan import LaunchPlan
from campaign.supervisor.launching import LauncherProcesses

# In torchrun's summary of its workers. A negative code is a signal.
_WORKER_EXIT = re.compile(r"^\s*exitcode\s*: (-?\d+)", re.MULTILINE)

log = logging.getLogger(__name__)


class RankExits:
    """Agents report the exits. Where one has been away, the shims' files and the launcher fill the gap."""

    def __init__(
        self, plan: LaunchPlan, agents: AgentPool, reports: AttemptReports, processes: LauncherProcesses
    ) -> None:
        self.unreadable = False  # at the last look, a shim's file may have been missed
        self._plan, self._agents, self._reports, self._processes = plan, agents, reports, processes
        self._from_files: dict[str, RankExit] = {}
        self._hidden_in_files: dict[int, HiddenFailure] = {}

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
                    if "hidden" in record:
                        hidden = HiddenFailure.of(record["host"], record["rank"], record["hidden"])
                        self._hidden_in_files[hidden.rank] = hidden
        except (OSError, CampaignError) as error:
            level = logging.DEBUG if self.unreadable else logging.WARNING
            log.log(level, "The ranks' exit files cannot be read for now: %s", error)
            self.unreadable = True
        else:
            self.unreadable = False

    @property
    def hidden(self) -> dict[int, HiddenFailure]:
        """By rank, as of the last call of `so_far`."""
        return self._hidden_in_files | self._reports.hidden.copy()

    def unmasked(self, exits: Sequence[RankExit]) -> list[RankExit]:
        """With the trainer's own status in place of its wrapper's 0, where that is known to be a signal."""
        signals = {rank: each.status for rank, each in self.hidden.items() if each.status and each.status < 0}
        return [replace(each, status=signals[each.rank]) if each.rank in signals else each for each in exits]

    def failures(self, exits: Sequence[RankExit]) -> list[RankExit]:
        """Those that doom the attempt. After a rank that died on its way out, the others may still finish."""
        return [each for each in self.unmasked(exits) if each.failed and not self._died_on_way_out(each)]

    def _died_on_way_out(self, ending: RankExit) -> bool:
        """The hook does not see every exit code, so an exit with one is a failure wherever it came."""
        if ending.rank not in self._reports.exiting:
            return False
        workers = [int(code) for code in _WORKER_EXIT.findall(ending.stderr)]
        return ending.signal is not None or (bool(workers) and max(workers) < 0)

    def programs_on_way_out(self, exits: Sequence[RankExit]) -> set[str]:
        """What the ranks that did not end well were running, if every one was on its way out. Else empty."""
        by_rank, hidden = {each.rank: each for each in self.unmasked(exits)}, self.hidden
        running = {
            rank: name for each in self._reports.exiting_now.copy().values() for rank, name in each.items()
        }
        programs = set()
        for rank in range(self._plan.shims):
            ending = by_rank.get(rank)
            if ending is None and rank in running:
                programs.add(running[rank])
            elif ending and self._died_on_way_out(ending):
                programs.add(self._reports.exiting[rank])
            elif ending is None or ending.status != 0 or rank in hidden:
                return set()
        return programs

    def exit_code(self, exits: Sequence[RankExit]) -> int:
        """A launcher can exit with 0 although it lost a rank, so each rank has to have said so itself."""
        statuses = [ending.status for ending in exits]
        if len(exits) < self._plan.shims:
            statuses += [1 if status is None else status for status in self._processes.statuses]
            if self.unreadable or self._agents.hears_all(self._plan.hosts):
                statuses.append(1)
        worst = next((status for status in statuses if status not in (0, NOT_FINISHED)), max(statuses))
        return 128 - worst if worst < 0 else worst
