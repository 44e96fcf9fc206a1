"""Real agents under an `mpiexec` that starts them in groups, wants certain arguments, or is slow."""

import json
import os
import signal
import sys
from dataclasses import replace

import psutil
import pytest

from campaign.spec.site import Site
from campaign.supervisor import agent_launches, agent_starter, launch_plan
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.launching import Machine
from tests.support.waiting import wait_for

# As PALS does, it ends all that it has started once one of its hosts is declared dead, and not before.
MPIEXEC = """
import json, os, subprocess, sys, time
from pathlib import Path

here, words = Path(__file__).parent, sys.argv[1:]
if words == ["--version"]:
    sys.exit(print("cray-pals"))
start = words.index(sys.executable)
options, hosts = words[:start], Path(words[words.index("--hostfile") + 1]).read_text().split()
call = {"options": options, "hosts": hosts, "role": words[start + 4], "pid": os.getpid()}
with open(here / "calls", "a") as calls:
    print(json.dumps(call), file=calls)
rules = json.loads((here / "rules").read_text())
if not set(rules.get("needs", [])) <= set(options) or set(rules.get("refuses", [])) & set(options):
    sys.exit(1)
children = []
for rank, host in enumerate(hosts):
    if host in rules.get("hangs", []):
        continue
    while (here / f"{host}.slow").exists():
        time.sleep(0.05)
    children.append(subprocess.Popen(words[start:], env=os.environ | {"PALS_RANKID": str(rank)}))
    if words[start + 4] == "agent":
        (here / f"{host}.pid").write_text(str(children[-1].pid))
while len(children) < len(hosts) or any(child.poll() is None for child in children):
    if any((here / f"{host}.dead").exists() for host in hosts):
        for child in children:
            child.kill()
        sys.exit("ping failed")
    time.sleep(0.05)
"""
HOSTS = ("n1", "n2", "n3", "n4")


class Pals:
    def __init__(self, rig):
        self.rig, self.folder = rig, rig.folder / "bin"
        self.folder.mkdir()
        (self.folder / "mpiexec").write_text(f"#!{sys.executable} -IS\n{MPIEXEC}")
        (self.folder / "mpiexec").chmod(0o755)

    def pool(self, hosts=HOSTS, arguments=(), nodes=None, **rules):
        (self.folder / "rules").write_text(json.dumps(rules))
        self.site = Site(launcher="pals", launcher_args=arguments)
        machine = replace(Machine.of(hosts, self.site, nodes), virtual=True)
        self.rig.agents = AgentPool(machine, self.rig.folder / "agents", node_limit=30)
        return self.rig.agents

    def agent(self, host):
        return int((self.folder / f"{host}.pid").read_text())

    def calls(self, role="agent"):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call["role"] == role]


@pytest.fixture
def pals(rig, monkeypatch):
    pals = Pals(rig)
    monkeypatch.setenv("PATH", str(pals.folder), prepend=":")
    return pals


@pytest.fixture
def one_group(monkeypatch):
    for module in (agent_launches, agent_starter):
        monkeypatch.setattr(module, "MOST_LAUNCHES", 1)


def never():
    return False


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("dismissed", [True, False])
def test_a_dead_nodes_neighbours_are_heard_throughout_the_next_attempt(pals, rig, one_group, dismissed):
    agents, others = pals.pool(), ["n1", "n2", "n4"]
    assert agents.start_agents(HOSTS, never) == []
    os.kill(pals.agent("n3"), signal.SIGSTOP)
    wait_for(lambda: agents.silent(["n3"], longer_than=2), "the node's last beat to be read")
    agents._server.connections()["n3"].heard -= agents.silence_limit
    if dismissed:
        agents.dismiss("n3")
    assert agents.start_agents(others, never) == []
    first, second = pals.calls()
    assert second["hosts"] == others

    def launcher_gives_up(progress):
        (pals.folder / "n3.dead").touch()
        if has_ended(first["pid"]) and agents.hears_all(others):
            (rig.folder / "go").touch()

    rig.hooks.each_turn = launcher_gives_up
    agents.machine = replace(agents.machine, spellings={host: host for host in others})
    outcome = rig.run("timeout 30 sh -c 'until [ -e go ]; do sleep 0.1; done'", nodes=3, site=pals.site)
    assert (outcome.exit_code, outcome.clean, len(pals.calls())) == (0, True, 2)
    assert agents.start_agents(others, never) == []
    assert len(pals.calls()) == 2


def test_a_group_in_which_one_agent_never_starts_is_started_again_without_it(pals, one_group, monkeypatch):
    class FastClock(agent_starter.AwakeClock):
        """Runs out one look after all that can start has started."""

        is_due = False

        def tick(self):
            self.now += 1000 * self.is_due
            self.is_due = len(agents.connected()) == 3 and len(pals.calls()) == len(launches)
            return super().tick()

    monkeypatch.setattr(agent_starter, "AwakeClock", FastClock)
    agents = pals.pool(hangs=["n3"])
    launches = agents._launches._launches
    assert agents.start_agents(HOSTS, never) == ["n3"]
    assert [call["hosts"] for call in pals.calls()] == [list(HOSTS), ["n3"], ["n1", "n2", "n4"]]
    assert agents.connected() == {"n1", "n2", "n4"}


def test_a_dead_spare_shares_no_launch_with_a_working_node(pals, one_group):
    assert pals.pool(nodes=3).start_agents(HOSTS, never) == []
    assert sorted(call["hosts"] for call in pals.calls()) == [["n1", "n2", "n3"], ["n4"]]


def test_a_first_agent_may_take_far_longer_than_a_silent_node(pals, monkeypatch):
    class FastClock(agent_starter.AwakeClock):
        """Five seconds a look once the first agent is there, until the slow one may start after 90."""

        def tick(self):
            if self.now >= 90:
                (pals.folder / "n2.slow").unlink(missing_ok=True)
            elif agents.connected():
                self.now += 5
            return super().tick()

    monkeypatch.setattr(agent_starter, "AwakeClock", FastClock)
    (pals.folder / "n2.slow").touch()
    agents = pals.pool(HOSTS[:2])
    assert agents.start_agents(HOSTS[:2], never) == []
    assert len(pals.calls()) == 2


def test_agents_get_the_arguments_that_the_launcher_needs_and_not_those_of_ranks(pals):
    agents = pals.pool(HOSTS[:1], ("--depth", "16", "--pmi=pmix"), needs=["--pmi=pmix"], refuses=["--depth"])
    assert agents.start_agents(HOSTS[:1], never) == []
    assert len(pals.calls()) == 1


def test_agents_go_without_arguments_that_keep_them_all_down(pals, caplog):
    agents = pals.pool(HOSTS[:2], ("--only-for-ranks",), refuses=["--only-for-ranks"])
    assert agents.start_agents(HOSTS[:2], never) == []
    assert "without the site's launcher_args" in caplog.text


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"ranks_per_node": 1, "launch": "nodes"}, "--cpu-bind none --pmi=pmix"),
        ({"ranks_per_node": 1, "launch": "ranks"}, "--cpu-bind none --pmi=pmix tile.sh"),
    ],
)
def test_a_binding_for_other_ranks_is_not_applied(pals, rig, keys, options):
    assert pals.pool(HOSTS[:1]).start_agents(HOSTS[:1], never) == []
    arguments = ("--depth", "4", "--pmi=pmix", "tile.sh")
    site = Site(launcher="pals", ranks_per_node=2, cpu_bind="list:0:1", launcher_args=arguments)
    assert rig.run("true", site=site, **keys).exit_code == 0
    assert " ".join(pals.calls("shim")[0]["options"]).endswith(f"--envall {options}")


def test_a_rank_may_open_as_many_files_as_the_hard_limit_allows(rig, monkeypatch):
    shim = launch_plan.node_command
    lowered = ("bash", "-c", 'ulimit -Sn 256; ulimit -Hn 900; exec "$@"', "-")
    monkeypatch.setattr(launch_plan, "node_command", lambda *given: (*lowered, *shim(*given)))
    assert rig.run("echo limit $(ulimit -Sn)").exit_code == 0
    assert "limit 900" in rig.output
