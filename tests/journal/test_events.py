"""Typed events, their fold into snapshots, and stored plans."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from campaign.journal import events
from campaign.journal.event_log import EventLog
from campaign.journal.fold import fold
from campaign.journal.layout import RunDir
from campaign.journal.plans import Plans
from campaign.journal.snapshot import Snapshot
from campaign.journal.stage_status import StageStatuses
from campaign.journal.stage_version import (
    StageVersion,
    read_version,
    split_additions,
    stored_form,
    with_additions,
)
from campaign.journal.state import State
from campaign.report.status import describe
from campaign.spec.stage import Limits, Stage

TRAIN = StageVersion(stage=Stage(name="train"), origin="file", folder=".", workdir=".")


def saved(step):
    return events.CheckpointCommitted(stage="train", generation=1, step=step, path=f"step-{step}")


@given(st.sampled_from(list(events.KINDS.values())).flatmap(lambda kind: st.builds(kind)))
def test_every_event_survives_the_disk_and_a_field_of_a_later_release(event):
    stored = json.loads(json.dumps(events.encode(event)))
    read = events.decode({**stored, "later": 1})
    assert read == event or "nan" in repr(event)
    assert events.encode(read).keys() == stored.keys()


def test_events_that_cannot_be_read_are_counted_and_shown(tmp_path):
    state = State(RunDir.create(tmp_path, "c"))
    state.write_plan({"train": TRAIN})
    good = {"format": 1, **events.encode(saved(5))}
    records = [good | {"step": "five"}, good | {"event": "later"}, {"format": 1, "event": "checkpoint"}, good]
    lines = [json.dumps(record | {"n": n}) for n, record in enumerate(records, 1)]
    (state.run.journal / "a.jsonl").write_text("\n".join([*lines, lines[-1], '{"torn', ""]))
    state.refresh()
    assert dict(state.history.generation(TRAIN).checkpoints) == {5: "step-5"}
    assert describe(state, {})["warnings"][-1:] == [
        "4 journal events cannot be read, the first as a `checkpoint` event has no valid step."
    ]


def test_a_snapshot_never_changes():
    before = fold([saved(5)])
    after = fold([saved(10), events.CheckpointLost(stage="train", generation=1, step=5, reason="")], before)
    assert [list(each.generation(TRAIN).checkpoints) for each in (before, after)] == [[5], [10]]
    with pytest.raises(TypeError):
        before.generation(TRAIN).checkpoints[1] = "x"
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.generation(TRAIN).highest = 1


def test_a_status_needs_no_run_directory():
    class NothingCommitted:
        def has_outputs(self, *_):
            return False

    later = TRAIN.model_copy(update={"stage": Stage(name="later", after=("train",))})
    plans = Plans().followed_by(
        [{"removed": [], "stages": {"train": stored_form(TRAIN), "later": stored_form(later)}}]
    )
    history = fold([events.StageFailure(stage="train", generation=1, reason="It broke.")])
    statuses = StageStatuses(Snapshot(plans, history=history), NothingCommitted())
    assert [statuses.of(name).state for name in plans.stages] == ["failed", "blocked"]


@pytest.mark.parametrize("form", [stored_form, lambda version: version.model_dump(exclude_defaults=True)])
def test_a_default_that_changes_does_not_change_a_stored_stage(monkeypatch, form):
    stored = form(TRAIN)
    try:
        monkeypatch.setattr(Limits.model_fields["jobs"], "default", 99)
        monkeypatch.setattr(Stage.model_fields["walltime"], "default", 99)
        for model in (Limits, Stage, StageVersion):
            model.model_rebuild(force=True)
        assert (Limits().jobs, Stage(name="new").walltime) == (99, 99)
        stage = read_version(stored, 1).stage
    finally:
        monkeypatch.undo()
        for model in (Limits, Stage, StageVersion):
            model.model_rebuild(force=True)
    assert (stage.limits.jobs, stage.walltime) == (3, 3600)


def test_fields_that_the_first_release_would_refuse_are_stored_apart():
    outputs = {"hf": {"type": "hf-checkpoint", "name": "hf"}}
    stage = Stage(name="a", adapter="auto", guard={"max_skipped": 5, "skips": 2}, outputs=outputs)
    stored = stored_form(TRAIN.model_copy(update={"stage": stage}))
    first, added = split_additions(stored)
    assert ("adapter" in first["stage"], first["stage"]["outputs"]) == (False, outputs)
    assert (first["stage"]["guard"]["skips"], added["stage"]["guard"]) == (2, {"max_skipped": 5})
    assert set(first["stage"]["checkpoints"]) == {"path", "layout", "every", "keep", "keep_every"}
    assert set(first["stage"]["checkpoints"]) == {"path", "layout", "every", "keep", "keep_every"}
    assert with_additions(first, added) == stored


def test_a_line_that_was_written_again_after_another_counts_once(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"format": 1, "n": n, "event": n}) + "\n" for n in (1, 2, 1, 4, 3))
    )
    assert sorted(record["n"] for record in EventLog(tmp_path).read_new()) == [1, 2, 3, 4]
