"""EIO, ESTALE and stalls on the nodes and in the supervisor end no healthy trainer."""

import errno
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from campaign.node import dialling, probe, storage
from campaign.node.lease_watcher import LeaseWatcher, SupervisorContact
from campaign.node.probe import ProbeFaultKind
from campaign.supervisor import agent_pool, launch_plan
from campaign.supervisor.attempt import Interruption
from campaign.supervisor.probing import ProbeSpec
from tests.supervisor.conftest import ROOT

# For an agent or a shim: the first two calls on each of these paths fail.
FLAKY = """
import builtins, collections, errno, os
calls = collections.Counter()
def flaky(call):
    def failing(path, *rest, **named):
        calls[call, path] += 1
        if str(path).startswith({folder!r}) and calls[call, path] <= 2:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
        return call(path, *rest, **named)
    return failing
builtins.open, os.stat, os.chdir = map(flaky, (builtins.open, os.stat, os.chdir))
"""
UNTIL_ASKED = """
print('step: 1  loss: 1.5')
while not os.path.exists(os.environ['CAMPAIGN_STOP_FILE']): time.sleep(0.02)
"""


def fail_on(monkeypatch, owner, name, part, times=10**9):
    """Calls on a path that holds `part` give EIO. Returns the list of those that did."""
    real, failed = getattr(owner, name), []

    def failing(path, *rest, **named):
        if part in str(path) and len(failed) < times:
            failed.append(path)
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return real(path, *rest, **named)

    monkeypatch.setattr(owner, name, failing)
    return failed


def test_an_agent_and_a_shim_wait_for_their_files_and_their_folder(rig, monkeypatch):
    prelude = FLAKY.format(folder=str(rig.folder))
    code = f"import sys; sys.path.append({ROOT!r})\n{prelude}from campaign.node import shim\n"
    code += "sys.exit(shim.main(sys.argv[2]))"
    monkeypatch.setattr(launch_plan, "node_command", lambda *rest: (sys.executable, "-ISc", code, *rest))
    rig.start_agents(prelude=prelude)
    (rig.folder / "train").symlink_to("/bin/echo")
    assert rig.run((str(rig.folder / "train"), "trained")).exit_code == 0
    *waits, last = rig.output.splitlines()
    waited_for = [Path(line.split()[-1].rstrip(".")).name for line in waits]
    assert (waited_for, last) == (["launch.json", "next-lease", rig.folder.name, "train"], "trained")
    assert "ESTALE for" in rig.agents_log


def test_the_wait_backs_off_and_ends_and_a_lasting_error_is_not_waited_for(monkeypatch, tmp_path):
    pauses, said = [], []
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(FileNotFoundError):
        storage.wait_out(lambda: storage.read_json(str(tmp_path / "absent")), said.append)
    assert (pauses, said) == ([], [])
    fail_on(monkeypatch, os, "stat", "broken")
    with pytest.raises(OSError, match="broken"):
        storage.wait_out(lambda: storage.exists("broken"), said.append)
    assert (pauses[:3], max(pauses), len(said)) == ([0.1, 0.2, 0.4], 5, 1)
    assert 1800 <= sum(pauses) < 1805


def test_an_unreadable_lease_ends_no_rank_and_is_read_again(monkeypatch, tmp_path, caplog):
    class OneAttempt:
        def next_leases(self):
            return {"a": str(tmp_path)}

        def end(self, attempts):
            ended.extend(attempts)

    ended, watcher = [], LeaseWatcher(OneAttempt(), SupervisorContact(), 1)
    fail_on(monkeypatch, os, "stat", str(tmp_path), times=1)
    watcher.look()
    assert (ended, "cannot be read" in caplog.text) == ([], True)
    watcher.look()
    assert ended == ["a"]


def test_an_agent_that_cannot_see_its_file_does_not_take_the_job_for_over(monkeypatch, tmp_path):
    job = {"file": str(tmp_path / "agents.json"), "unheard": str(tmp_path)}
    fail_on(monkeypatch, os, "stat", "agents.json", times=1)
    assert [dialling._report_no_heartbeat(job, "a") for _ in range(2)] == [True, False]


def test_the_stop_file_is_tried_again(rig, monkeypatch, caplog):
    failed = fail_on(monkeypatch, Path, "touch", "stop", times=3)
    fail_on(monkeypatch, Path, "unlink", ".json")
    rig.hooks.each_turn = lambda progress: Interruption("stopped", "Asked.")
    rig.write(train=UNTIL_ASKED)
    assert (rig.run("python train.py").exit_code, len(failed)) == (0, 3)
    assert "will be tried again" in caplog.text


def test_an_outage_while_an_agent_is_being_replaced(rig, monkeypatch):
    def each_turn(progress):
        if progress.step and not killed:
            killed.append(rig.agents._launches.end(["n1"]))
        if len(hostfiles) == 2 and rig.agents.connected():
            return Interruption("stopped", "Asked.")
        return None

    monkeypatch.setattr(agent_pool, "REDIAL_SECONDS", 0)
    monkeypatch.setattr(agent_pool, "REVIVAL_SECONDS", 0.2)
    monkeypatch.setattr(agent_pool, "MOST_REVIVALS", 1)
    fail_on(monkeypatch, os, "listdir", "unheard")
    rig.start_agents()
    hostfiles = fail_on(monkeypatch, Path, "write_text", "agents-2.hosts", times=2)
    listings = fail_on(monkeypatch, os, "listdir", "exits")
    killed, rig.hooks.each_turn = [], each_turn
    rig.write(train=UNTIL_ASKED)
    assert (rig.run("python train.py").exit_code, len(hostfiles), bool(listings)) == (0, 2, True)


def test_a_storage_error_in_the_jobs_own_hook(rig, caplog):
    def poll(progress):
        (rig.folder / "polled").touch()
        raise OSError(errno.EIO, "injected")

    rig.hooks.poll = poll
    assert rig.run("until [ -e polled ]; do sleep 0.05; done").exit_code == 0
    assert "injected" in caplog.text


def test_a_probe_says_what_kind_of_fault_it_found(rig):
    def kind(**keys):
        fault = agents.probe(["n1"], ProbeSpec(**{"paths": [rig.folder], "cwd": rig.folder, **keys}))["n1"]
        return fault and (fault.kind, fault.status)

    agents = rig.start_agents()
    (rig.folder / "mounted").mkdir()
    assert kind(argv=["true"]) is None
    assert kind(paths=[rig.folder / "absent"]) == (ProbeFaultKind.STORAGE, None)
    assert kind(devices=999) == (ProbeFaultKind.DEVICES, None)
    assert kind(argv=["false"]) == (ProbeFaultKind.USER_PROBE, 1)
    unmounts = ["sh", "-c", "rmdir mounted; false"]
    assert kind(paths=[rig.folder / "mounted"], argv=unmounts) == (ProbeFaultKind.STORAGE, None)


def test_a_probe_reports_a_stall_and_a_wrong_sum(monkeypatch):
    back, request, stat = threading.Event(), {"paths": ["stalled"], "devices": 0, "argv": None}, os.stat
    monkeypatch.setattr(probe, "STORAGE_SECONDS", 0.05)
    monkeypatch.setattr(
        os, "stat", lambda path, **named: back.wait() if path == "stalled" else stat(path, **named)
    )
    assert probe.find_fault("a", request)["kind"] == "storage"
    back.set()
    monkeypatch.setattr(probe, "STORAGE_SECONDS", 60)
    monkeypatch.setattr(probe, "_wrong_sum", lambda: True)
    assert probe.find_fault("a", request)["kind"] == "arithmetic"
