"""What the nodes after the head do when the supervisor's main thread stops, or the head does."""

import socket
import sys

import pytest

from campaign.node import head_monitor, threads
from campaign.node.head_monitor import HeadMonitor
from campaign.node.lease_watcher import SupervisorContact
from tests.support.waiting import wait_for


class Scene:
    def __init__(self, folder, monkeypatch):
        self.seconds, self._file = 0.0, folder / "failover"
        monkeypatch.setattr(head_monitor, "time", self)
        write = f"import sys; open({str(self._file)!r}, 'a').write(' '.join(sys.argv[1:]))"
        self.job = {"head": "a", "guards": ["b"], "beat": 1, "head_silence": 30, "stall_seconds": 100}
        self.job["rescue"] = [sys.executable, "-Sc", write]
        self.contact = SupervisorContact()
        self.contact.address, self.contact.heard_at, self.contact.confirmed_at = "127.0.0.1", 0, 0
        self.monitor = HeadMonitor(self.job, "b", self.contact)

    def monotonic(self):
        return self.seconds

    def go_on(self, seconds, heard, confirmed):
        """Returns the arguments of the failover command, if it has run."""
        for _ in range(seconds):
            self.seconds += 1
            if heard:
                self.contact.heard_at = self.seconds
            if confirmed:
                self.contact.confirmed_at = self.seconds
            self.monitor.look()
        return self._file.read_text() if self._file.exists() else None


@pytest.fixture
def scene(tmp_path, monkeypatch):
    return Scene(tmp_path, monkeypatch)


def test_a_stuck_main_thread_is_noticed_although_every_beat_is_answered(scene):
    assert scene.go_on(90, heard=True, confirmed=False) is None
    assert scene.go_on(1, heard=True, confirmed=True) is None
    assert scene.go_on(90, heard=True, confirmed=False) is None
    assert scene.go_on(20, heard=True, confirmed=False) == "--witness b"


def test_a_supervisor_of_the_first_release_need_not_confirm_the_lease(scene):
    del scene.job["stall_seconds"]
    assert scene.go_on(4000, heard=True, confirmed=False) is None


def test_the_head_is_blamed_only_if_its_agent_is_silent_too(scene, monkeypatch):
    monkeypatch.setattr(scene.monitor, "_head_answers", lambda: True)
    assert scene.go_on(60, heard=False, confirmed=False) is None
    monkeypatch.setattr(scene.monitor, "_head_answers", lambda: False)
    assert scene.go_on(35, heard=False, confirmed=False) == "--witness b --lost a"


def test_the_monitor_and_the_echo_outlive_an_exception(monkeypatch, caplog):
    def once(name, then):
        def work(*arguments):
            if name not in failed:
                failed.append(name)
                raise RuntimeError(f"injected into {name}")
            then(*arguments)

        return work

    def answer_once(listener):
        with listener, listener.accept()[0] as caller:
            caller.send(b".")

    failed, answers, listener = [], [], socket.create_server(("127.0.0.1", 0))
    job = {"head": "a", "guards": ["a"], "echo_port": listener.getsockname()[1]}
    contact = SupervisorContact()
    contact.address = "127.0.0.1"
    monitor = HeadMonitor(job, "a", contact)
    monkeypatch.setattr(socket, "create_server", lambda _: listener)
    connect = socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda address, timeout: connect(address, 60))
    monkeypatch.setattr(head_monitor, "LOOK_SECONDS", 0.2)
    monkeypatch.setattr(head_monitor, "_echo", once("echo", answer_once))
    monitor.look = once("look", lambda: (monitor.stop(), answers.append(monitor._head_answers())))
    monitor.start()
    assert wait_for(lambda: answers) == [True]
    threads.log_failures()
    assert all(f"injected into {name}" in caplog.text for name in ("echo", "look"))
