"""Claims, the journal, the lease and the agents' door."""

import ast
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign import node
from campaign.base.disk import Numbered, read_record
from campaign.base.errors import CampaignError
from campaign.journal.event_log import EventLog
from campaign.journal.lease import Superseded, newest_lease
from campaign.node.wire import encode
from campaign.supervisor.heartbeat_server import HeartbeatServer
from tests.support.waiting import wait_for


def test_of_many_who_claim_one_wins_and_all_who_append_do(tmp_path):
    claims = Numbered(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        wins = list(pool.map(lambda who: claims.claim(1, {"who": who}), range(8)))
        numbers = list(pool.map(lambda who: claims.append({"who": who}), range(16)))
    assert (sum(wins), claims.read(1)["who"]) == (1, wins.index(True))
    assert [claims.read(number)["who"] for number in numbers] == list(range(16))


def test_events_are_ordered_by_what_their_writer_had_read(tmp_path):
    first, second = EventLog(tmp_path, "z"), EventLog(tmp_path, "a")
    first.append({"event": "cause", "time": 9e9})
    second.read_new()
    second.append({"event": "effect", "time": 0})
    assert [event["event"] for event in EventLog(tmp_path).read_new()] == ["cause", "effect"]


@given(steps=st.lists(st.lists(st.integers(1, 3), max_size=12), max_size=4), block=st.integers(1, 400))
def test_files_read_in_blocks_merge_as_one_sort_would(tmp_path_factory, steps, block):
    folder, everything = tmp_path_factory.mktemp("journal"), []
    for writer, gaps in enumerate(steps):
        own = [{"n": sum(gaps[: index + 1]), "event": writer} for index in range(len(gaps))]
        (folder / f"{writer}.jsonl").write_text("".join(json.dumps({"format": 1, **e}) + "\n" for e in own))
        everything += own
    with mock.patch.multiple("campaign.journal.event_log", FIRST_BLOCK=1, BLOCK=block):
        assert EventLog(folder).read_new() == sorted(everything, key=lambda event: event["n"])


def test_a_failed_read_loses_no_event(tmp_path):
    EventLog(tmp_path, "a").append({"event": "kept"})
    (tmp_path / "b.jsonl").write_text('{"format": 2, "n": 2, "event": "new"}\n')
    reader = EventLog(tmp_path)
    with pytest.raises(CampaignError, match="upgrade"):
        reader.read_new()
    (tmp_path / "b.jsonl").unlink()
    assert [event["event"] for event in reader.read_new()] == ["kept"]


@given(torn=st.binary(max_size=40))
def test_a_torn_line_costs_only_itself(tmp_path_factory, torn):
    folder = tmp_path_factory.mktemp("journal")
    writer, reader = EventLog(folder), EventLog(folder)
    writer.append({"event": "before"})
    with open(next(folder.iterdir()), "ab") as file:
        file.write(torn)
    assert [event["event"] for event in reader.read_new()] == ["before"]
    writer.append({"event": "after"})
    assert [event["event"] for event in reader.read_new()] == ["after"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "record").write_text(json.dumps({"format": 2}))
    with pytest.raises(CampaignError, match="upgrade parsl-campaign"):
        read_record(tmp_path / "record")


def test_nothing_can_be_staged_or_committed_under_an_old_lease(tmp_path, monkeypatch):
    start = newest_lease(Numbered(tmp_path / "leases"))
    old = start.take_next(1, "job")
    (old.staging / "sealed").mkdir()
    new = old.take_next(1, "job")
    for late in (
        lambda: old.take_next(1, "job"),
        lambda: old.commit(old.staging / "sealed", tmp_path / "out"),
    ):
        with pytest.raises(Superseded):
            late()
    monkeypatch.setattr(type(old), "check", lambda _: None)  # as if it had looked just before
    with pytest.raises(NotADirectoryError):
        old.commit(old.staging / "sealed", tmp_path / "out")
    with pytest.raises(NotADirectoryError):
        (old.staging / "outputs").mkdir(parents=True)
    assert (new.staging.is_dir(), (tmp_path / "out").exists()) == (True, False)


@pytest.mark.parametrize(
    "hello",
    [encode({"host": "a", "key": "other"}), encode({"host": "z", "key": "key"}), b"GET /\n", b"x" * 5000],
)
def test_beats_are_accepted_only_from_this_job(hello):
    hub = HeartbeatServer(["a"], "key", "127.0.0.1")
    with socket.create_connection(("127.0.0.1", hub.port)) as stranger:
        stranger.sendall(hello)
        assert (stranger.recv(1), hub.connections()) == (b"", {})
    with socket.create_connection(("127.0.0.1", hub.port)) as agent:
        agent.sendall(encode({"host": "a", "key": "key"}))
        wait_for(lambda: "a" in hub.connections())
    hub.close()


def test_node_code_needs_only_the_standard_library_of_python_3_9():
    added_since = {"tomllib", "annotationlib", "compression"}
    removed_since = {"asynchat", "asyncore", "cgi", "crypt", "distutils", "imp", "pipes", "telnetlib"}
    standard = sys.stdlib_module_names - added_since - removed_since
    for path in Path(node.__file__).parent.rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            names = [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
            names += (
                [statement.module] if isinstance(statement, ast.ImportFrom) and not statement.level else []
            )
            assert all(n.startswith("campaign.node") or n.split(".")[0] in standard for n in names)


def test_the_hook_runs_the_environments_own_sitecustomize_too(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    env = {"PYTHONPATH": f"{Path(node.__file__).with_name('hook')}:{tmp_path}", "CAMPAIGN_AGENT": "@nobody"}
    done = subprocess.run([sys.executable, "-c", "print('mine')"], env=env, capture_output=True)
    assert (done.stdout, done.stderr) == (b"theirs\nmine\n", b"")
