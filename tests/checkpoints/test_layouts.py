"""Other trainers' folders, and the damage that shows without a checksum."""

import errno
import io
import itertools
import json
import math
import os
import struct
import zipfile
from pathlib import Path

import pytest

from campaign.checkpoints import layouts, pointers
from campaign.checkpoints.nan_scan import find_nan
from campaign.checkpoints.truncation import visible_damage
from tests.support.layouts import scan


def build(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def hf(step, without=None):
    files = dict.fromkeys(("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"), "x")
    files["trainer_state.json"] = json.dumps({"global_step": step})
    return {f"checkpoint-{step}/{name}": text for name, text in files.items() if name != without}


def named(*names):
    return dict.fromkeys(names, "x")


def deepspeed(tag, *ranks):
    shards = (f"{tag}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in ranks)
    return named(f"{tag}/mp_rank_00_model_states.pt", *shards)


POINTER = "latest_checkpointed_iteration.txt"
MEGATRON = named("iter_0000009/mp_rank_00/model_optim_rng.pt", "iter_0000010/mp_rank_00/model_optim_rng.pt")
NEMO = "gpt--val_loss=0.00-step={0}-consumed_samples={0}0.0"
OLMO = ("train/rank0.pt", "model_and_optim/.metadata", ".metadata.json")


def under(folder, *names):
    return named(*(f"{folder}/{name}" for name in names))


def rng(step, *ranks):
    return hf(step, without="rng_state.pth") | named(*(f"checkpoint-{step}/rng_state_{r}.pth" for r in ranks))


def orbax(folder, committed):
    metadata = json.dumps({"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": committed})
    return {f"{folder}/_CHECKPOINT_METADATA": metadata, f"{folder}/default/_METADATA": "{}"}


SECOND_IS_TORN = {
    "hf marked as incomplete": hf(9) | hf(10) | named("checkpoint-10/checkpoint-is-incomplete.txt"),
    "hf with a gap in its ranks": rng(9, 0, 1) | rng(10, 0, 2),
    "hf without its last rank": rng(9, 0, 1, 2) | rng(10, 0, 1),
    "megatron's torch_dcp": under("iter_0000009", "a.distcp", ".metadata")
    | under("iter_0000010", "a.distcp", ".metadata")
    | {POINTER: "9"},
    "megatron's torch_dist": under("iter_0000009", "a.distcp", ".metadata", "common.pt", "metadata.json")
    | under("iter_0000010", "a.distcp", ".metadata", "common.pt"),
    "lightning with deepspeed": deepspeed("step=9.ckpt/checkpoint", 0, 1)
    | deepspeed("step=10.ckpt/checkpoint", 0, 1)
    | {"step=9.ckpt/latest": "checkpoint"},
    "verl": named("global_step_9/actor/model.pt", "global_step_10/actor/model.pt") | {POINTER: "9"},
    "deepspeed under verl's name": deepspeed("global_step_9", 0)
    | deepspeed("global_step_10", 0)
    | {"latest": "global_step_9"},
    "deepspeed under our name": deepspeed("step9", 0) | deepspeed("step10", 0) | {"latest": "step9"},
    "nemo": under(NEMO.format(9), "weights/metadata.json", "context/io.json")
    | under(NEMO.format(10) + "-last", "weights/metadata.json", "context/io.json")
    | named(NEMO.format(10) + "-last-unfinished"),
    "olmo": under("step9", *OLMO) | under("step10", *OLMO[:2]) | named("step11-tmp/train/rank0.pt"),
    "orbax": orbax("9", 2) | orbax("10", None) | orbax("11.orbax-checkpoint-tmp", 2),
    "orbax with a prefix": orbax("step_09", None)
    | named("step_09/commit_success.txt")
    | orbax("step_10", None),
    "marker": named("step-9/.complete", "step-10/.metadata"),
    "ezpz": named("step-9/.complete", "step-10/.metadata", "step-10/meta.json"),
    "torchtitan": named("checkpoint/step-9/.metadata", "checkpoint/step-10/__0_0.distcp"),
    "hf without its state": hf(9) | hf(10, without="trainer_state.json"),
    "hf without its optimizer": hf(9) | hf(10, without="optimizer.pt"),
    "hf without its rng": hf(9) | hf(10, without="rng_state.pth"),
    "hf cut short": hf(9) | hf(10) | {"checkpoint-10/trainer_state.json": '{"glo'},
    "megatron": MEGATRON | {POINTER: "9"},
    "megatron with an empty pointer": named(
        "iter_0000009/a.distcp", "iter_0000009/metadata.json", "iter_0000010/a.distcp"
    )
    | {POINTER: ""},
    "deepspeed": deepspeed("global_step9", 0, 1)
    | deepspeed("global_step10", 0, 1)
    | {"latest": "global_step9"},
    "deepspeed without a rank": deepspeed("tag9", 0, 1) | deepspeed("tag10", 0),
    "lightning": named(
        "logs/version_0/checkpoints/epoch=0-step=9.ckpt",
        "logs/version_1/checkpoints/epoch=1-step=10.ckpt/.metadata",
    ),
}


@pytest.mark.parametrize("files", SECOND_IS_TORN.values(), ids=SECOND_IS_TORN)
def test_whole_and_torn_checkpoints_are_told_apart(tmp_path, files):
    build(tmp_path, files | named("runs/events.out", "tmp-checkpoint-11/.complete", "step-12.txt"))
    assert [(found.step, found.flaw is None) for found in scan(tmp_path)] == [(9, True), (10, False)]


@pytest.mark.parametrize(
    "beside",
    [
        "best/step-9/.complete",
        "best_11/.complete",
        "export/checkpoint-11/config.json",
        "checkpoint-11/config.json",
        "samples/step_11/a.png",
        "run/pictures/step-11/a.png",
        "run/copies/of/step-11/.complete",
    ],
)
def test_copies_exports_and_samples_are_no_checkpoints(tmp_path, beside):
    build(tmp_path, named("run/step-9/.complete", "run/step-10/.metadata", beside))
    assert [found.path for found in scan(tmp_path)] == [tmp_path / f"run/step-{n}" for n in (9, 10)]


def test_a_pointer_follows_the_fallback(tmp_path):
    build(tmp_path, MEGATRON | {POINTER: "10"})
    pointers.point_at(scan(tmp_path)[0])
    assert (tmp_path / POINTER).read_text() == "9"


@pytest.mark.parametrize("pointer", [{}, {POINTER: "release"}])
@pytest.mark.parametrize(
    "files",
    [
        deepspeed("global_step9", 0),
        named("iter_0000009/mp_rank_00/model_optim_rng.pt"),
        under("iter_0000009", "a.distcp", ".metadata"),
        named("global_step_9/actor/model.pt"),
    ],
)
def test_a_first_save_is_whole_only_once_a_pointer_names_it(tmp_path, files, pointer):
    build(tmp_path, files | pointer)
    (found,) = scan(tmp_path)
    assert "does not name it yet" in found.flaw
    assert layouts.judge_committed(found.path, 9).flaw is None  # a pointer that is lost later is no damage
    pointers.point_at(found)
    assert scan(tmp_path)[0].flaw is None


def test_a_trainer_may_go_on_with_fewer_ranks(tmp_path):
    arguments = {"checkpoint-9/training_args.bin": "4 ranks", "checkpoint-10/training_args.bin": "2 ranks"}
    build(tmp_path, rng(9, 0, 1, 2, 3) | rng(10, 0, 1) | arguments)
    assert [found.flaw for found in scan(tmp_path)] == [None, None]


def test_verl_leaves_no_checkpoint_where_it_has_deleted_the_actor(tmp_path):
    build(tmp_path, named("global_step_9/data.pt", "global_step_10/actor/model.pt") | {POINTER: "10"})
    assert [found.flaw for found in scan(tmp_path)] == ["it has no model", None]


@pytest.mark.parametrize("parent", ["12345", "max_step=100", "global_step_3"])
def test_a_folder_that_is_only_named_like_a_checkpoint_is_looked_into(tmp_path, parent):
    build(tmp_path, named(f"{parent}/step-9/.complete"))
    assert [found.step for found in scan(tmp_path)] == [9]


@pytest.mark.parametrize(
    ("files", "second", "nine"),
    [
        (MEGATRON | {"iter_0000009/train_state.pt": "state 9"}, "latest_train_state.pt", "state 9"),
        (MEGATRON, "latest_train_state.pt", None),
        (deepspeed("global_step9", 0) | {"latest": "global_step10"}, POINTER, "9"),
    ],
    ids=["Megatron-Bridge", "Megatron-Bridge after Megatron-LM", "Megatron-DeepSpeed"],
)
def test_a_second_pointer_follows_too(tmp_path, files, second, nine):
    build(tmp_path, files | {POINTER: "10", second: "10"})
    found = scan(tmp_path)[0]
    pointers.point_at(found)
    assert ((tmp_path / second).read_text() if (tmp_path / second).exists() else None) == nine
    pointers.point_at_nothing(found)
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == []


def test_nemo_is_given_a_last_checkpoint_when_its_own_has_been_set_aside(tmp_path):
    build(
        tmp_path, under(NEMO.format(9), "weights/metadata.json") | named(NEMO.format(9) + "-last-unfinished")
    )
    for _ in range(2):
        pointers.point_at(scan(tmp_path)[0])
    assert [path.resolve() for path in tmp_path.glob("*last*")] == [tmp_path / NEMO.format(9)]


def safetensors(kind, data):
    header = json.dumps({"w": {"dtype": kind, "shape": [], "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        zipped.writestr("data.pkl", "x" * 100)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "whole"), [("a.pt", archive()), ("a.safetensors", safetensors("F32", bytes(64)))]
)
def test_a_file_that_is_cut_short_shows(tmp_path, name, whole):
    verdicts = []
    for content in (whole, whole[:-9], whole[:20], b""):
        build(tmp_path, {name: content, ".complete": ""})
        verdicts.append(visible_damage(tmp_path, None))
    assert verdicts == [None, f"{name} is cut short", f"{name} is cut short", f"{name} is empty"]


@pytest.mark.parametrize(
    ("kind", "code", "cut"), [("F32", "f", 0), ("BF16", "f", 2), ("F16", "e", 0), ("F64", "d", 0)]
)
@pytest.mark.parametrize("odd", [math.nan, -math.nan, -math.inf, 65000.0])
def test_nan_is_found_and_a_masks_infinity_is_not(tmp_path, kind, code, cut, odd):
    data = b"".join(struct.pack(f"<{code}", value)[cut:] for value in (1.5, -1.99, odd, 0.0))
    build(tmp_path, {"model.safetensors": safetensors(kind, data)})
    assert bool(find_nan(tmp_path)) == math.isnan(odd)


PARENTS = ["attempt-1", "chat-template", "lr3e-4-temp0.7", "temp", "staging", "_runs", "partial", "final"]


@pytest.mark.parametrize("parent", PARENTS)
@pytest.mark.parametrize("files", SECOND_IS_TORN.values(), ids=SECOND_IS_TORN)
def test_no_folder_is_overlooked_for_a_word_in_its_name(tmp_path, files, parent):
    build(tmp_path / parent, {name.removeprefix("logs/version_"): text for name, text in files.items()})
    assert [(found.step, found.flaw is None) for found in scan(tmp_path)] == [(9, True), (10, False)]


@pytest.mark.parametrize("name", ["tmp-checkpoint-500", "step-5.tmp", "_step-5", "ckpt_5.partial"])
def test_a_save_under_a_temporary_name_is_no_checkpoint(tmp_path, name):
    build(tmp_path, named(f"{name}/.complete") | deepspeed("tmp-checkpoint-7/global_step7", 0))
    assert scan(tmp_path) == []


@pytest.mark.parametrize("other", ["best", "staging"])
def test_a_word_above_every_series_does_not_make_a_copy_the_main_series(tmp_path, other):
    build(tmp_path / "final-run", named("saves/step-9/.complete", f"{other}/step-11/.complete"))
    assert [found.step for found in scan(tmp_path)] == [9]


def intercept_calls(patch, before_call):
    for module, name in ((os, "stat"), (os, "scandir"), (os, "listdir"), (io, "open")):
        real = getattr(module, name)

        def call(path, *args, real=real, **options):
            before_call(path)
            return real(path, *args, **options)

        patch.setattr(module, name, call)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EBADF])
@pytest.mark.parametrize("files", SECOND_IS_TORN.values(), ids=SECOND_IS_TORN)
def test_an_error_in_any_call_propagates(tmp_path, files, code):
    build(tmp_path, files)
    expected = scan(tmp_path)
    for failing in itertools.count():
        calls = []

        def fail_once(path, calls=calls, failing=failing):
            calls.append(path)
            if len(calls) == failing + 1:
                raise OSError(code, os.strerror(code))

        with pytest.MonkeyPatch.context() as patch:
            intercept_calls(patch, fail_once)
            try:
                found = scan(tmp_path)
                break
            except OSError:
                continue
    assert found == expected
    assert len(calls) == failing > 2  # the first scan to return is the one in which no call failed


def test_a_folder_that_may_not_be_read_is_passed_over_unless_it_is_the_top_one(tmp_path, monkeypatch):
    def refuse(path):
        if str(path).endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied")

    build(tmp_path, named("step-9/.complete", "lost+found/a"))
    intercept_calls(monkeypatch, refuse)
    assert [found.step for found in scan(tmp_path)] == [9]
    with pytest.raises(PermissionError):
        scan(tmp_path / "lost+found")


@pytest.mark.parametrize("files", SECOND_IS_TORN.values(), ids=SECOND_IS_TORN)
def test_a_known_checkpoint_is_not_looked_at_again(tmp_path, monkeypatch, files):
    build(tmp_path, files)
    found, calls = scan(tmp_path), []
    intercept_calls(monkeypatch, calls.append)
    committed = {each.step: each.path.relative_to(tmp_path).as_posix() for each in found}
    again = layouts.scan(tmp_path, "auto", committed)
    assert ([each.path for each in again.committed], again.others) == ([each.path for each in found], [])
    assert not [call for call in calls for each in found if Path(call).is_relative_to(each.path)]
