"""Saves in no framework's layout: found by a guess, a pattern or a marker, and told from torn ones."""

import json
import os
import pickle
import re

import pytest

from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.logged_steps import step_at
from campaign.checkpoints.plain_names import guessed_saves, marked_saves, matching_saves
from campaign.checkpoints.plain_saves import judge_saves
from campaign.checkpoints.truncation import plain_damage
from campaign.journal.curves import Point
from campaign.policy.resume import starts_over
from campaign.spec.checkpoint_pattern import CheckpointPattern, check_marker
from campaign.spec.stage import Checkpoints
from tests.checkpoints.test_layouts import archive, build, deepspeed, named, safetensors


def found_in(folder, pattern=None, marker=None):
    lister = FolderLister(folder)
    if pattern:
        saves = matching_saves(lister, CheckpointPattern.parse(pattern), marker)
    else:
        saves = marked_saves(lister, marker) if marker else guessed_saves(lister)
    return judge_saves(folder, saves, Checkpoints(pattern=pattern, marker=marker), {}).others


def llmc(step, done=True):
    files = named(f"model_{step:08d}.bin", *(f"state_{step:08d}_{rank:05d}.bin" for rank in (0, 1)))
    return files | ({f"DONE_{step:08d}": ""} if done else {})


@pytest.mark.parametrize(
    "name",
    [
        "ckpt_200.pt",
        "checkpoint_00000200.pth.tar",
        "run1/model-200.safetensors",
        "gpt2_124M_step200.pt",
        "epoch_3_iter_200.pth",
        "epoch=200-val_loss=0.21.ckpt",
        "hpc_ckpt_200.ckpt",
        "0000200.pt",
    ],
)
def test_a_file_with_a_step_in_its_name_is_a_checkpoint(tmp_path, name):
    build(tmp_path, named(name, "log_300.txt", "sample_300.png"))
    assert [(each.step, each.path, each.flaw) for each in found_in(tmp_path)] == [
        (200, tmp_path / name, None)
    ]


@pytest.mark.parametrize(
    "names",
    [
        "model-00001-of-00002.safetensors",
        "model_124M.pt model_1.5B.pt",
        "model_0.pt model_1.pt model_2.pt",
        "ckpt_100/model_3.pt",
        "rng_state_1.pth",
        "best_model_100.pt export/model_100.pt ema_step_100.pt",
        "ckpt_100.pt.tmp tmp_ckpt_100.pt",
        "shard_00003.bin activations_step_100.pt",
        "ckpt.pt model_100.pt",
        "meta_100.json",
    ],
)
def test_shards_sizes_ranks_and_exports_are_no_checkpoints(tmp_path, names):
    build(tmp_path, named(*names.split()))
    assert found_in(tmp_path) == []


SECOND_IS_TORN = {
    "llm.c": (llmc(9) | llmc(10, done=False), None, None),
    "a file fewer": (named("model_9.pt", "optim_9_rank0.pt", "meta_9.json", "model_10.pt"), None, None),
    "smaller": ({"ckpt_9.pt": "x" * 5000, "ckpt_10.pt": "x" * 4000}, None, None),
    "a rank fewer": (named("w9.r0", "w9.r1", "w10.r0"), "w{step}.r*", None),
    "a marker inside": (named("a/s009/DONE", "b/s010/w"), "*/s{step:03d}", "DONE"),
    "a marker beside": (named("w9.dat", "9.ok", "w10.dat"), "w{step}.dat", "{step}.ok"),
    "a marker alone": (named("run1/save_9/DONE", "run1/save_10/w", "run1/best_11/DONE"), None, "DONE"),
    "a marker alone, for files": (named("ckpt_9.pt", "OK_9", "ckpt_10.pt"), None, "OK_{step}"),
    "a file that it must hold": (named("x/y/s9/model.pt", "x/y/s10/other"), "**/s{step}/model.pt", None),
    "a known layout": (deepspeed("t9", 0) | deepspeed("t10", 0) | {"latest": "t9"}, "t{step}", None),
    "a temporary name": (named("gpt2_9_a", "gpt2_9_b", "gpt2_10_a", "gpt2_10_b.tmp"), "gpt2_{step}*", None),
}


@pytest.mark.parametrize(("files", "pattern", "marker"), SECOND_IS_TORN.values(), ids=SECOND_IS_TORN)
def test_whole_and_torn_saves_are_told_apart(tmp_path, files, pattern, marker):
    build(tmp_path, files)
    verdicts = [(each.step, each.flaw is None) for each in found_in(tmp_path, pattern, marker)]
    assert verdicts == [(9, True), (10, False)]


def test_a_steps_files_are_one_checkpoint(tmp_path):
    build(tmp_path, llmc(9) | named("main.log"))
    (found,) = found_in(tmp_path)
    assert found.path.name == "model_00000009.bin"
    assert {path.name for path in (found.path, *found.companions)} == llmc(9).keys()


def test_a_save_that_has_shrunk_is_whole_once_the_trainer_has_got_past_it(tmp_path):
    build(tmp_path, {"ckpt_9.pt": "x" * 5000, "ckpt_10.pt": "x" * 2000, "ckpt_11.pt": "x" * 2000})
    assert [each.flaw for each in found_in(tmp_path)] == [None, None, None]


def test_a_marker_that_every_save_writes_must_be_as_new_as_the_save(tmp_path):
    build(tmp_path, named("w9", "DONE", "w10"))
    for time, name in enumerate(("w9", "DONE", "w10")):
        os.utime(tmp_path / name, (time, time))
    flaws = [each.flaw for each in found_in(tmp_path, "w{step}", "DONE")]
    assert flaws == [None, "its DONE is from an earlier save"]


STATE = {"step": 30, "weights": [0.5] * 9, "note": "a ( and a ["}
FORMATS = [archive(), safetensors("F32", bytes(64)), json.dumps(STATE).encode(), pickle.dumps(STATE)]


@pytest.mark.parametrize("whole", FORMATS, ids=["zip", "safetensors", "JSON", "pickle"])
def test_a_file_of_any_name_shows_wherever_it_is_cut(tmp_path, whole):
    file, earlier = tmp_path / "state.dat", tmp_path / "earlier"
    earlier.write_bytes(whole)
    passed = []
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        passed += [] if plain_damage(file, earlier) else [length]
    assert passed == [len(whole)]


@pytest.mark.parametrize(
    "content", [pickle.dumps(STATE) + b"tensors", b"[train]\nstep = 3", b"30", b"{\0\1\2"]
)
def test_a_file_of_another_format_is_not_called_torn(tmp_path, content):
    build(tmp_path, {"ckpt.pt": content})
    assert plain_damage(tmp_path / "ckpt.pt", None) is None


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("/scratch/ckpt_{step}.pt", "checkpoints.path"),
        ("../ckpt.pt", "inside the checkpoint folder"),
        ("ckpt_{iter}.pt", "cannot read {iter}"),
        ("ckpt_%06d.pt", "write {step}"),
        ("ckpt_{step.pt", "cannot read"),
        (r"ckpt_(\d+)\.pt", "not a regular expression"),
        ("$CAMPAIGN_CHECKPOINTS/ckpt.pt", "not expanded"),
        ("ckpt_[0-9.pt", "without its ]"),
        ("*", "would match logs"),
    ],
)
def test_a_bad_pattern_says_what_is_wrong(pattern, said):
    with pytest.raises(ValueError, match=re.escape(said)):
        CheckpointPattern.parse(pattern)


def test_a_marker_stays_in_the_checkpoint_folder():
    with pytest.raises(ValueError, match="in a checkpoint or beside it"):
        check_marker("../DONE")


def test_check_names_each_bad_key(project):
    stages = {
        "a": {"command": "true", "checkpoints": {"pattern": "ckpt_{iter}.pt"}},
        "b": {"command": "true", "checkpoints": {"pattern": "ckpt.pt", "marker": "DONE_{step}"}},
    }
    project.write(stages)
    said = project.cli("check", "demo.yaml", code=2).stderr
    assert "a.checkpoints.pattern: cannot read {iter}" in said
    assert "b.checkpoints.marker: can hold {step} only if the pattern does" in said


@pytest.mark.parametrize(("moment", "step"), [(0.2, None), (2.1, 20), (2.9, 30), (5.1, 50), (99, 60)])
def test_a_save_is_of_the_step_that_was_logged_as_it_was_written(moment, step):
    by_epoch = list(zip(range(1, 7), (10, 20, 30, 10, 20, 30), strict=True))
    assert step_at(by_epoch, moment) == step


def curve(steps, loss):
    return [Point(0, step, loss - place / 10, None) for place, step in enumerate(steps)]


@pytest.mark.parametrize(
    ("earlier", "first", "over"),
    [
        (curve(range(1, 20), 3), curve((1, 2, 3), 3), True),
        (curve(range(1, 20), 3), curve((11, 12, 13), 3), False),
        (curve(range(1, 20), 3), curve((1, 2, 3), 1.5), False),
        (curve((1, 2, 3, 4, 1, 2, 3, 4), 3), curve((1, 2, 3), 3), False),
    ],
    ids=["from step 0", "resumed", "counts from each launch", "counts within an epoch"],
)
def test_low_steps_alone_do_not_show_that_a_trainer_started_over(earlier, first, over):
    assert starts_over(earlier, first) == over
