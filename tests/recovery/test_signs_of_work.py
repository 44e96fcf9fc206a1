"""What tells a quiet but healthy rank from a wedged one, on real processes and folders."""

import socket
import subprocess
import sys

import pytest

from campaign.checkpoints.write_activity import WriteActivity
from campaign.node import processes, rank_process, traffic
from campaign.node.rank_process import RankProcess
from campaign.node.ranks import merge_alike
from tests.support.waiting import wait_for

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def start(server):
    children = []

    def start(code):
        dial = f"import os, socket, time; peer = socket.create_connection({server.getsockname()})"
        children.append(subprocess.Popen([sys.executable, "-S", "-c", f"{dial}\n{code}"]))
        return RankProcess({"is": "python", "pid": children[-1].pid, "mark": ""}), server.accept()[0]

    yield start
    processes.end_all(None, [child.pid for child in children])
    for child in children:
        child.wait()


@linux
@pytest.mark.parametrize(("size", "busy"), [(50_000, True), (10, False)])
def test_an_upload_is_work_and_polling_is_not(start, monkeypatch, fake_clock, size, busy):
    monkeypatch.setattr(rank_process, "time", fake_clock)
    member, peer = start(f"while peer.recv(1): peer.sendall(bytes({5 * size}))")
    with peer, peer.makefile("rb") as received:
        for _ in range(2):
            peer.send(b".")
            received.read(5 * size)
            fake_clock.sleep(0.5)
            seen = member.busy([member.pid], processes.table(), traffic.carried())
    assert seen == busy


@linux
@pytest.mark.parametrize(
    ("code", "awaits"), [("peer.recv(1)", True), ("os.system('sleep 600')", True), ("time.sleep(600)", False)]
)
def test_a_wait_for_another_program_is_told_from_a_sleep(start, code, awaits):
    member, peer = start(code)
    with peer:
        wait_for(
            lambda: "sleep" in processes.sleeps_in(member.pid) or member.awaits(processes.table()) is not None
        )
        age = member.awaits(processes.table())
    assert (age is not None and 0 <= age < 90) == awaits


def test_a_save_grows_and_a_log_or_a_committed_checkpoint_does_not(tmp_path, fake_clock):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-0.tmp").mkdir()
    growth = WriteActivity([tmp_path], lambda: [str(tmp_path / "step-1")])

    def look():
        fake_clock.sleep(100)
        growth.poll()
        return growth.grew_at

    for name in ("train.log", "metrics.jsonl", "step-1/weights"):
        (tmp_path / name).write_text("x")
    assert (look(), growth.unfinished) == (None, False)
    (tmp_path / "step-2.tmp").mkdir()
    begun = look()
    assert growth.unfinished
    assert look() == begun
    (tmp_path / "step-2.tmp/weights").write_text("x")
    assert look() > begun


def test_ranks_are_merged_only_where_nothing_is_lost():
    def row(rank, waiting=True, **groups):
        return {"rank": rank, "waiting": waiting, "stack": [], "groups": groups}

    merged = merge_alike([row("0", a=5, b=1), row("1", a=5, c=2), row("2", a=4), row("3", False, a=5)])
    assert [(each["rank"], each["size"], each["groups"]) for each in merged] == [
        ("0,1", 2, {"a": 5, "b": 1, "c": 2}),
        ("2", 1, {"a": 4}),
        ("3", 1, {"a": 5}),
    ]
