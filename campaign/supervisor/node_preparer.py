"""Has the nodes unpack their copies and start their warm parents, and tells the user where that fails."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from campaign.base import clock
from campaign.base.disk import Record
from campaign.node.command import NotWarm, check_shape
from campaign.node.launch_files import CachePlan, PackPlan, WarmPlan
from campaign.node.messages import PrepareAnswer
from campaign.node.node_cache import NodeCache
from campaign.node.unpacking import PREFIX
from campaign.spec.stage import Stage
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt_reports import ColdStart

UNPACK_SECONDS = 1800
CLEAN_UP_SECONDS = 20

_NEEDS_MPI = {
    "CCL_PROCESS_LAUNCHER": ("pmix", "hydra"),
    "CCL_ATL_TRANSPORT": ("mpi",),
    "CCL_KVS_MODE": ("mpi", "pmix_ofi"),
    "CAMPAIGN_BACKEND": ("mpi",),
}


def why_cold(stage: Stage, argv: Sequence[str], env: Mapping[str, str], platform: str) -> str | None:
    """What rules out forking this stage's ranks, whatever the nodes are like."""
    if platform != "linux":
        return "forking a process that has loaded torch is safe only on Linux"
    if stage.launch != "ranks" and (stage.launch == "nodes" or stage.nodes * stage.ranks_per_node > 1):
        return "the command starts its own ranks"
    if stage.mpi:
        return "MPI has to start the ranks"
    if stage.mpi is None and stage.site.launcher_plugin.may_use_mpi:
        return "ranks that mpiexec starts may use MPI (if these do not, set `mpi: false`)"
    if setting := next((name for name, values in _NEEDS_MPI.items() if env.get(name) in values), None):
        return f"with {setting}={env[setting]}, MPI or PMIx has to start the ranks"
    try:
        check_shape(argv)
    except NotWarm as error:
        return str(error)
    return None


def _parent_key(stage: Stage, command: Record, guessed: Sequence[str]) -> str:
    """It changes with anything that would change what a parent imports."""
    standing = {name: value for name, value in command["env"].items() if not name.startswith("CAMPAIGN_")}
    identity = json.dumps([command["argv"], command["cwd"], standing, [*stage.preload, *guessed], stage.mpi])
    return hashlib.sha256(identity.encode()).hexdigest()


class NodePreparer:
    """Decides, for each attempt of a job, whether ranks are forked and which nodes use their own copy.

    Virtual nodes share what this process keeps ready, to spare a laptop's memory.
    """

    def __init__(self, agents: AgentPool, note: Callable[[str], None]) -> None:
        self._agents, self._note = agents, note
        self._own = NodeCache("") if agents.machine.virtual else None
        self._said: set[tuple[str, bool]] = set()
        self._key = ""  # of what the parents import
        self._given_up: set[str] = set()  # such keys
        self._guessed: list[str] = []  # what the parents import only because an earlier attempt did
        self._asked: CachePlan = {"argv": [], "env": {}, "cwd": "", "warm": None, "pack": None}

    def prepare(
        self,
        stage: Stage,
        hosts: Sequence[str],
        command: Record,
        pack: Record | None,
        interrupted: Callable[[], bool],
        used: Sequence[str] = (),
    ) -> Record:
        """Returns what the attempt's shims need to know.

        `command` holds argv, env and cwd. `used` names the modules that the last attempt imported.
        """
        was_idle = not self._asked["warm"] and not self._asked["pack"]
        warm, placed = self._warm(stage, command, used), self._placed(pack) if pack else None
        self._asked = CachePlan(
            argv=command["argv"], env=command["env"], cwd=command["cwd"], warm=warm, pack=placed
        )
        if was_idle and not warm and not placed:
            return {"warm": None, "pack": None}
        answers = self._ask(hosts, interrupted)
        for host, answer in answers.items():
            if answer["lost"]:
                self._note(f"Importing again{self._on(host)}, because {answer['lost']}.")
            if answer["not_unpacked"]:
                self._say(f"The shared disk's copy is used{self._on(host)}", answer["not_unpacked"])
            if answer["refusal"]:
                self.take_cold_start(ColdStart(host, answer["refusal"], lasting=True))
        if unanswered := [host for host in hosts if host not in answers and not interrupted()]:
            self._say(f"Nothing is kept ready{self._on(unanswered[0])}", "the node's agent does not answer")
        without = [host for host in hosts if host not in answers or answers[host]["not_unpacked"]]
        return {
            "warm": None if self._key in self._given_up else warm,
            "pack": placed and {**placed, "without": without},
        }

    def _warm(self, stage: Stage, command: Record, used: Sequence[str]) -> WarmPlan | None:
        if stage.restart != "warm":
            return None
        self._guessed = [name for name in used if name not in stage.preload]
        if _parent_key(stage, command, self._guessed) in self._given_up:
            self._guessed = []
        self._key = _parent_key(stage, command, self._guessed)
        if reason := why_cold(stage, command["argv"], {**os.environ, **command["env"]}, sys.platform):
            self._say("Ranks start cold", reason)
        if reason or self._key in self._given_up:
            return None
        if self._guessed:
            self._say("The framework is preloaded", f"an earlier attempt imported {', '.join(self._guessed)}")
        return {
            "key": _parent_key(stage, command, []),
            "address": f"{self._agents.agent_prefix}.warm",
            "shared": self._agents.machine.virtual,
            "preload": [*stage.preload, *self._guessed],
            "may_use_mpi": stage.mpi is None and not self._agents.machine.virtual,
        }

    def _placed(self, pack: Record) -> PackPlan:
        folder = str(Path(pack["disk"], f"{PREFIX}{self._agents.token}"))
        shared = self._agents.machine.virtual
        return PackPlan(parts=pack["parts"], python=pack["python"], folder=folder, shared=shared, without=[])

    def _ask(self, hosts: Sequence[str], interrupted: Callable[[], bool]) -> dict[str, PrepareAnswer]:
        """The spares begin too, but are waited for only once they are needed."""
        answers: dict[str, PrepareAnswer] = {}
        if not self._own:
            self._agents.tell(self._agents.connected() - set(hosts), {"do": "prepare", "plan": self._asked})
        deadline = clock.monotonic() + (UNPACK_SECONDS if self._asked["pack"] else 60)
        while hosts and clock.monotonic() < deadline:
            if self._own:
                heard = dict.fromkeys(hosts, self._own.prepare(self._asked))
            else:
                heard = self._agents.prepare(hosts, self._asked)
            answers |= {host: answer for host, answer in heard.items() if "busy" not in answer}
            hosts = [host for host in heard if host not in answers]
            if hosts and interrupted():
                break
        return answers

    def take_cold_start(self, cold: ColdStart) -> None:
        """A rank could not be forked. One that never can ends the framework's preloading, or else all."""
        if cold.lasting:
            self._given_up.add(self._key)
            what = "Ranks start cold this time, and then without the framework preloaded"
            self._say(what if self._guessed else "Ranks start cold", cold.reason)
        else:
            self._say(f"Ranks start cold{self._on(cold.host)} this time", cold.reason)

    def _on(self, host: str) -> str:
        return "" if self._own else f" on {host}"

    def _say(self, what: str, why: str) -> None:
        """Each reason once, however many nodes have it."""
        if (said := (why, bool(self._guessed))) not in self._said:
            self._said.add(said)
            self._note(f"{what}, because {why}.")

    def close(self) -> None:
        if self._own:
            self._own.close()
        elif self._asked["pack"]:  # an agent gets only a second to leave
            self._agents.release(CLEAN_UP_SECONDS)
