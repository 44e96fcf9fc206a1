"""Accelerate's layout, and DeepSpeed's behind the links that its adapter makes."""

import json
import zipfile

import pytest

from campaign.checkpoints import pointers
from campaign.checkpoints.truncation import visible_damage
from tests.support.layouts import scan

WHOLE = ("model.safetensors", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl")


def save(folder, files=WHOLE, step=None):
    folder.mkdir(parents=True)
    for name in files:
        (folder / name).write_text("x")
    if step is not None:
        (folder / "campaign_step.json").write_text(json.dumps({"version": 1, "step": step, "stage": "a/1"}))
    return folder


def found(folder):
    return [(each.step, each.layout, each.flaw) for each in scan(folder)]


@pytest.mark.parametrize("name", ["step_7", "checkpoint-7", "epoch_7", "checkpoints/checkpoint_7", "run7b"])
def test_a_save_of_any_name_is_found_without_the_adapter(tmp_path, name):
    save(tmp_path / name)
    assert found(tmp_path) == [(7, "accelerate", None)]


@pytest.mark.parametrize(
    ("name", "step"), [("checkpoint_7", 400), ("epoch_7", 400), ("step_7", 7), ("model_step_7", 7)]
)
def test_the_adapters_note_gives_the_step_unless_the_name_does(tmp_path, name, step):
    save(tmp_path / name, step=400)
    assert found(tmp_path) == [(step, "accelerate", None)]


def test_a_save_without_a_note_comes_after_those_with_one(tmp_path):
    save(tmp_path / "epoch_9", step=400)
    (save(tmp_path / "epoch_10") / "campaign_step.json").write_text('{"version": 1, "st')
    save(tmp_path / "epoch_11")
    assert [step for step, _, _ in found(tmp_path)] == [400, 401, 402]


@pytest.mark.parametrize("missing", ["random_states_0.pkl", "custom_checkpoint_0.pkl"])
def test_a_save_that_lacks_a_late_file_is_torn(tmp_path, missing):
    files = {*WHOLE, "custom_checkpoint_0.pkl"}
    save(tmp_path / "epoch_0", files)
    save(tmp_path / "epoch_1", files - {missing})
    assert [flaw for _, _, flaw in found(tmp_path)] == [None, f"it has no {missing}"]


def test_a_save_of_fewer_ranks_is_whole(tmp_path):
    save(tmp_path / "epoch_0")
    save(tmp_path / "epoch_1", WHOLE[:-1])
    assert [flaw for _, _, flaw in found(tmp_path)] == [None, None]


def test_an_export_is_no_checkpoint(tmp_path):
    save(tmp_path / "epoch_0", ("model.safetensors", "config.json"))
    assert found(tmp_path) == []


def test_random_states_that_are_cut_short_are_damage(tmp_path):
    with zipfile.ZipFile(tmp_path / "random_states_0.pkl", "w") as archive:  # as `torch.save` writes them
        archive.writestr("data.pkl", "x" * 100)
    assert visible_damage(tmp_path, None) is None
    file = tmp_path / "random_states_0.pkl"
    file.write_bytes(file.read_bytes()[:60])
    assert visible_damage(tmp_path, None) == "random_states_0.pkl is cut short"


def test_a_linked_deepspeed_save_is_judged_by_the_scripts_own_pointer_and_moves_it(tmp_path):
    stage, latest = tmp_path / "stage", tmp_path / "out/latest"
    stage.mkdir()
    for epoch in (1, 2, 3):
        saved = save(tmp_path / f"out/epoch{epoch}", ["mp_rank_00_model_states.pt"])
        (stage / f"global_step{100 * epoch}").symlink_to(saved)
    latest.write_text("epoch2")
    first, second, third = scan(stage)
    assert (first.flaw, second.flaw, third.flaw) == (None, None, "latest does not name it yet")
    pointers.point_at(first)
    assert latest.read_text() == "epoch1"
    first.path.unlink()
    pointers.point_at_nothing(first)
    assert not latest.exists()
