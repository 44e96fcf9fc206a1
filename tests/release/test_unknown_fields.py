"""Readers pass over fields and events that a later release has added."""

import json

import pytest

from tests.release.archive import recorded
from tests.release.compare import differences
from tests.release.outcome import check_trainers
from tests.release.views import read_views

ADDED = {"from_a_later_release": {"size": 1}}
# The keys of these mappings are names that a user chose, or those of files and packages.
NAMED = {"stages", "inputs", "outputs", "queues", "files", "ancestors"}
# These are not ours at any depth.
FOREIGN = {"arguments", "env", "base_env", "defaults", "downloads", "versions"}


def widen(value, named=False):
    if isinstance(value, list):
        return [widen(item) for item in value]
    if not isinstance(value, dict):
        return value
    if named:
        return {key: widen(item) for key, item in value.items()}
    return {key: item if key in FOREIGN else widen(item, key in NAMED) for key, item in value.items()} | ADDED


def widen_directory(run):
    """Every record that has a version, apart from those inside checkpoints, which checksums cover."""
    widened = set()
    for path in run.rglob("*.json"):
        record = json.loads(path.read_text())
        if record.keys() & {"format", "version"} and not (path.parent / "checksums.json").exists():
            path.write_text(json.dumps(widen(record)))
            widened.add(path.name)
    assert widened >= {"record.json", "ended.json", "guard.json", "job.json", "outputs.json", "source.json"}
    for path in run.glob("journal/*.jsonl"):
        events = [widen(json.loads(line)) for line in path.read_text().splitlines()]
        last = {key: events[-1][key] for key in ("format", "n", "time", "stage", "generation", "order")}
        of_no_stage = {key: last[key] for key in ("format", "n", "time")}
        events += [{**common, "event": "from-a-later-release", **ADDED} for common in (last, of_no_stage)]
        path.write_text("".join(json.dumps(event) + "\n" for event in events))


def test_a_directory_with_unknown_fields_shows_the_same(project, released):
    values = released("stopped")
    project.close = lambda: None  # no job is started
    widen_directory(project.dir)
    assert differences(recorded("views"), read_views(project.folder, values)) == []


@pytest.mark.slow
def test_a_campaign_with_unknown_fields_continues(project, released, keepers):
    released("queued")
    close, project.close = project.close, lambda: None  # until it is known to open
    widen_directory(project.dir)
    start = keepers()
    queued = project.json("run", "local.yaml", "--detach")["stages"]["train"]["jobs"][-1]
    project.close = close
    assert queued["state"] == "queued"
    project.cli("stop", "pretrain")  # which takes seconds to import torch, and reads nothing more
    start()
    assert project.until_settled()["stages"]["train"]["attempts"][-1]["job"] == queued["id"]
    check_trainers(project)
