"""An exception in any thread of the supervisor or of an agent is logged, and the trainer does not notice."""

import socket
import subprocess
import threading
from pathlib import Path

import pytest

from campaign import node, supervisor
from campaign.logs.progress import ProgressReader
from campaign.logs.reader import LogReader
from campaign.node import processes
from campaign.node.rank_process import RankProcess
from campaign.node.ranks import NodeRanks
from campaign.node.wire import encode
from campaign.spec.stage import Fault
from campaign.supervisor.heartbeat_server import HeartbeatServer
from campaign.supervisor.output import OutputReader
from campaign.supervisor.probing import ProbeSpec
from tests.support.waiting import wait_for

STEPS = 12
TRAINER = f"for step in range(1, {STEPS + 1}): print(f'step: {{step}}  loss: 1.5'); time.sleep(0.05)"
UNTIL_THE_GATE = f"{TRAINER}\nwhile not os.path.exists('gate'): time.sleep(0.05)"
# It waits for each line to reach the log, so that no two are read at once.
IN_STEP_WITH_THE_LOG = f"""
for step in range(1, {STEPS + 1}):
    print(f'step: {{step}}  loss: 1.5')
    while not os.path.exists('log') or open('log').read().count('\\n') < step: time.sleep(0.01)
"""
EVERY_LINE = "".join(f"step: {step}  loss: 1.5\n" for step in range(1, STEPS + 1))

# For an agent: `fail(owner, name)` makes the next call raise.
FAIL = """
def fail(owner, name):
    real, failed = getattr(owner, name), []
    def failing(*arguments, **named):
        if not failed:
            failed.append(True)
            raise RuntimeError(f"injected into {name}")
        return real(*arguments, **named)
    setattr(owner, name, failing)
"""


def fail(monkeypatch, owner, name, calls):
    """Make the calls with these numbers raise, counting from 0. Returns a list that grows with each call."""
    real, made = getattr(owner, name), []

    def failing(*arguments, **named):
        made.append(True)
        if len(made) - 1 in calls:
            raise RuntimeError(f"injected into {name}")
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, failing)
    return made


def assert_trains(rig, trainer=IN_STEP_WITH_THE_LOG, **keys):
    rig.write(train=trainer)
    outcome = rig.run("python train.py", **keys)
    assert (outcome.exit_code, outcome.clean, rig.output) == (0, True, EVERY_LINE)


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (LogReader, "feed", range(99)),
        (OutputReader, "_await_more", [2, 3]),
        (OutputReader, "_parse", [2]),
        ("hooks", "take_reading", range(99)),
        ("job_log", "write", [1, 2, 5]),
        (HeartbeatServer, "_drop_unidentified", [0, 1, 2]),
        (HeartbeatServer, "_take_report", [0]),
        (subprocess.Popen, "wait", [0]),
    ],
)
def test_an_exception_in_a_thread_of_the_supervisor(rig, monkeypatch, caplog, owner, name, calls):
    rig.start_agents()
    fail(monkeypatch, getattr(rig, owner) if isinstance(owner, str) else owner, name, calls)
    assert_trains(rig)
    assert f"injected into {name}" in caplog.text


def test_a_parser_that_has_broken_does_not_make_a_healthy_trainer_look_hung(rig, monkeypatch, caplog):
    def until_broken(progress):
        wait_for(lambda: len(made) > 3, "the parser to break")

    made, rig.hooks.each_turn = fail(monkeypatch, ProgressReader, "feed", range(2, 999)), until_broken
    rig.write(train=f"{IN_STEP_WITH_THE_LOG}    time.sleep(0.2)")
    assert rig.run("python train.py", watchdog={"step": 1}).exit_code == 0
    assert (rig.output, "injected into feed" in caplog.text) == (EVERY_LINE, True)


def test_a_drill_that_fails(rig, monkeypatch, caplog):
    fail(monkeypatch, rig.start_agents(), "tell", [0])
    assert_trains(rig, faults=[(0, Fault(step=3, fault="abort"))])
    assert "injected into tell" in caplog.text


def test_output_that_the_log_never_takes_goes_to_stderr(rig, monkeypatch, capfd):
    fail(monkeypatch, rig.job_log, "write", range(999))
    rig.write(train=TRAINER)
    assert rig.run("python train.py").exit_code == 0
    assert capfd.readouterr().err == EVERY_LINE


def test_a_log_that_stalls_hides_no_step(rig, monkeypatch):
    back, write = threading.Event(), rig.job_log.write
    monkeypatch.setattr(rig.job_log, "write", lambda data: back.wait() and write(data))
    monkeypatch.setattr(rig.hooks, "take_reading", lambda reading: reading.step == STEPS and back.set())
    assert_trains(rig, TRAINER)


def test_an_exception_in_each_thread_of_an_agent(rig):
    targets = {
        "dial_supervisor": "agent",
        "look": "lease_watcher.LeaseWatcher",
        "add_progress": "ranks.NodeRanks",
        "inspect": "ranks.NodeRanks",
        "end": "ranks.NodeRanks",
        "free_port": "probe",
        "_wrong_sum": "probe",
        "_prepare": "node_cache.NodeCache",
        "take_report": "rank_process.RankProcess",
    }
    imports = "from campaign.node import agent, lease_watcher, node_cache, probe, rank_process, ranks\n"
    failures = "".join(f"fail({owner}, {name!r})\n" for name, owner in targets.items())
    agents = rig.start_agents(prelude=imports + FAIL + failures)
    assert agents.probe(["n1"], ProbeSpec([rig.folder], rig.folder)) == {"n1": None}
    assert "n1" in agents.prepare(["n1"], {"argv": [], "env": {}, "cwd": "", "warm": None, "pack": None})
    agents.tell(["n1"], {"do": "measure", "mark": ""})

    def all_but_the_teardown_have_failed(progress):
        if all(f"injected into {name}" in rig.agents_log for name in targets.keys() - {"end"}):
            (rig.folder / "gate").touch()

    rig.hooks.poll = all_but_the_teardown_have_failed  # which does not confirm the lease
    rig.write(train=UNTIL_THE_GATE)
    outcome = rig.run("python train.py", watchdog={"step": 60})
    assert (outcome.exit_code, outcome.clean, rig.output) == (0, True, EVERY_LINE)
    wait_for(lambda: "injected into end" in rig.agents_log)


def test_an_unknown_request_is_logged_and_kills_nothing(rig, caplog):
    def ask_for_something_new(progress):
        if progress.step and not asked:
            asked.append(rig.agents._ask(["n1"], {"do": "levitate", "mark": f"{rig.agents.token}-1"}))
            (rig.folder / "gate").touch()

    asked, rig.hooks.each_turn = [], ask_for_something_new
    assert_trains(rig, UNTIL_THE_GATE)
    assert asked == [{}]
    assert "does not know the request 'levitate'" in caplog.text
    wait_for(lambda: "levitate" in rig.agents_log)


@pytest.mark.parametrize("line", [b"nonsense\n", b"[]\n", encode({"is": "exit", "mark": ""})])
def test_an_unreadable_message_is_logged(caplog, line):
    server = HeartbeatServer(["a"], "key", "127.0.0.1")
    with socket.create_connection(("127.0.0.1", server.port)) as agent:
        agent.sendall(encode({"host": "a", "key": "key"}) + line)
        wait_for(lambda: server.log_problems() or "An unreadable message came from a" in caplog.text)
    server.close()


def test_a_rank_that_connects_while_an_earlier_attempt_is_ended_is_kept(monkeypatch):
    class Interleaved(RankProcess):
        def __eq__(self, other):  # `end` compares the processes as it drops the old ones
            if adder.ident is None:
                adder.start()
                adder.join(0.05)
            return self is other

    ranks = NodeRanks()
    old, kept, new = (Interleaved({"is": "python", "pid": 0, "mark": mark}) for mark in ("1", "2", "2"))
    adder = threading.Thread(target=ranks.add, args=[new])
    monkeypatch.setattr(processes, "end_all", lambda *_: True)
    for process in (old, kept):
        ranks.add(process)
    ranks.end(["1"])
    adder.join()
    assert ranks.connected == (kept, new)


def test_threads_start_in_one_place_and_the_supervisor_reads_one_clock():
    nodes, own = (list(Path(package.__file__).parent.rglob("*.py")) for package in (node, supervisor))
    starting = {path.name for path in nodes + own if "Thread(" in path.read_text()}
    # The last three run inside the trainer, which need not have the rest of the package.
    assert starting == {"threads.py", "sitecustomize.py", "link.py", "failure_save.py"}
    assert [path.name for path in own if "import time" in path.read_text()] == []
