"""Which rows and documents each step gets: epochs, mixtures, shuffling and reading ahead."""

import collections
import itertools
import json
import random
import threading

import numpy as np
import pytest

from campaign.base.errors import BadInput, CampaignError
from campaign.report.data_preview import preview_data
from campaign.spec.load import load_plan
from campaign.spec.recipes import last_step
from campaign.train.ranks import Ranks
from campaign_recipes import catalog
from campaign_recipes.data.ahead import ReadAhead
from campaign_recipes.data.files import find_files
from campaign_recipes.data.inputs import input_files
from campaign_recipes.data.mixture import MixedLanes, MixedRows, RowBatches
from campaign_recipes.data.order import Interleaving, permuted
from campaign_recipes.data.packed import Lanes
from campaign_recipes.data.rows import Rows
from tests.recipes.stages import write_rows
from tests.recipes.test_data import TOKENIZER, corpus_of

pytestmark = pytest.mark.torch


def numbered(folder, name, count):
    path = write_rows(folder / f"{name}.jsonl", [{"id": f"{name}{at}"} for at in range(count)])
    return Rows(find_files(path, None, ("jsonl",)), lambda row: row["id"], Ranks())


def ids(mixture, positions):
    return [rows[index] for rows, index in map(mixture.__getitem__, positions)]


@pytest.mark.parametrize("seed", range(8))
def test_every_stretch_has_each_parts_share_and_no_place_is_left_out(seed):
    chance = random.Random(seed)
    weights = [chance.choice([1, 3, 0.07, 0.5, 12]) for _ in range(chance.randint(1, 5))]
    drawn = [Interleaving(weights)[at] for at in range(400)]
    for part, weight in enumerate(weights):
        places = [place for each, place in drawn if each == part]
        assert places == list(range(len(places)))
        for start in range(0, 360, 17):
            count = sum(each == part for each, _ in drawn[start : start + 40])
            assert abs(count - 40 * weight / sum(weights)) < len(weights)


def test_without_weights_an_epoch_has_every_row_once(tmp_path):
    mixture = MixedRows({"a": numbered(tmp_path, "a", 7), "b": numbered(tmp_path, "b", 12)}, {}, 0)
    first, second = ids(mixture, range(19)), ids(mixture, range(19, 38))
    assert len(set(first)) == 19
    assert sorted(first) == sorted(second)
    assert first != second


def test_a_small_part_with_a_large_weight_is_repeated_evenly(tmp_path):
    parts = {"a": numbered(tmp_path, "a", 3), "b": numbered(tmp_path, "b", 50)}
    mixture = MixedRows(parts, {"a": 3, "b": 1}, 0)
    counts = collections.Counter(ids(mixture, range(40)))
    assert sorted(counts.values()) == [1] * 10 + [10] * 3
    assert "a: 3 rows, 75.0% of each batch, 10 epochs" in mixture.describe(40)


def test_one_input_keeps_the_first_releases_order(tmp_path):
    orders = [np.random.RandomState([0, 5, epoch]).permutation(9) for epoch in (0, 1)]
    mixture = MixedRows({"data": numbered(tmp_path, "a", 9)}, {}, 5)
    assert ids(mixture, range(18)) == [f"a{at}" for order in orders for at in order]


def test_the_next_batch_is_read_on_another_thread_and_the_position_is_of_what_was_used():
    threads, has_read_ahead = set(), threading.Event()

    def prepare(places, mine):
        threads.add(threading.current_thread())
        if places.start == 4:
            has_read_ahead.set()
        return [places[at] for at in mine]

    share = [range(2)]
    batches = RowBatches(4, lambda: share[0], prepare)
    assert batches.draw() == [0, 1]
    assert has_read_ahead.wait(60)
    assert batches.state_dict() == {"used": 4}
    share[0] = range(2, 4)  # as in a replay
    assert batches.draw() == [6, 7]
    batches.load_state_dict({"used": 40})
    assert batches.draw() == [42, 43]
    assert threading.current_thread() not in threads


def test_an_error_ahead_is_raised_only_when_it_is_reached():
    ahead = ReadAhead(lambda key: 1 / key)
    assert ahead.get(1, then=0) == 1
    with pytest.raises(ZeroDivisionError):
        ahead.get(0, then=None)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 300])
def test_permuted_is_a_permutation(count):
    assert sorted(permuted(at, count, "key") for at in range(count)) == list(range(count))


@pytest.mark.parametrize("kind", ["jsonl", "bin"])
def test_shuffling_gives_whole_documents_once_an_epoch_in_a_new_order(tmp_path, kind):
    texts = [f"{at:03}" + "x" * (at % 41) for at in range(200)]
    tokens = [token for text in texts for token in TOKENIZER.encode(text + TOKENIZER.eos_token)]
    path = tmp_path / f"corpus.{kind}"
    if kind == "bin":
        np.array(tokens, np.uint16).tofile(path)
    else:
        write_rows(path, [{"text": text} for text in texts])
    lanes = Lanes(corpus_of(path, 1), 1, range(1), 3, list, shuffle=True)
    first, second = (TOKENIZER.decode(lanes.take(len(tokens))[0]).split("<|end|>")[:-1] for _ in range(2))
    assert sorted(first) == sorted(second) == texts
    assert first != second
    assert sum(int(b[:3]) == int(a[:3]) + 1 for a, b in itertools.pairwise(first)) < 30


def test_mixed_corpora_resume_on_other_ranks_and_from_the_first_releases_state(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name * 5}{at}"} for at in range(300)])

    def lanes(name, mine, shuffle):
        return Lanes(corpus_of(tmp_path / f"{name}.jsonl", 4), 4, mine, 1, list, shuffle=shuffle)

    def mixed(mine):
        return MixedLanes({name: lanes(name, mine, True) for name in "ab"}, [3, 1], lambda: mine)

    whole, parts = mixed(range(4)), [mixed(range(3)), mixed(range(3, 4))]
    steps = [["a" in TOKENIZER.decode(row) for row in whole.take(30)] for _ in range(4)]
    assert [sum(step) for step in steps] == [sum(lane) for lane in zip(*steps, strict=True)] == [3] * 4
    for part in parts:
        part.load_state_dict(whole.state_dict())
    for _ in range(5):
        assert [row for part in parts for row in part.take(50)] == whole.take(50)

    old, new = (
        lanes("a", range(4), False),
        MixedLanes({"data": lanes("a", range(4), False)}, [1], lambda: range(4)),
    )
    old.take(77)
    new.load_state_dict({key: value for key, value in old.state_dict().items() if key != "shuffled"})
    assert new.take(200) == old.take(200)


def plan(folder, recipe="sft", inputs=("data",), **arguments):
    write_rows(folder / "a.jsonl", [{"prompt": "a", "completion": "b", "text": "c"}])
    (folder / "mine.py").write_text("def short(completion): return -len(completion)")
    stage = {"recipe": recipe, "inputs": dict.fromkeys(inputs, "a.jsonl"), "with": arguments}
    (folder / "c.yaml").write_text(json.dumps({"name": "c", "stages": {"s": stage}}))
    return load_plan(folder / "c.yaml", None, ())


def test_with_epochs_only_the_job_knows_the_steps(tmp_path):
    stage = plan(tmp_path, epochs=2).stages["s"]
    assert (last_step(stage), stage.outputs["hf"].name) == (None, "checkpoint-2-epochs-hf")
    assert last_step(plan(tmp_path, steps=None).stages["s"]) == 729
    steps = [catalog.FineTune(epochs=epochs, batch_size=10).steps_for(100) for epochs in (0.01, 1.1, 1.11)]
    assert steps == [1, 11, 12]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epochs": 2, "steps": 5}, "steps or epochs, not both"),
        ({"epoch": 2}, "did you mean epochs"),
        ({"epochs": 0}, "epochs"),
        ({"mixture": {"dta": 1}}, "did you mean data"),
        ({"mixture": {"data": 0}}, "mixture.data"),
        ({"inputs": ["data_a", "data-b"], "mixture": {"data_a": 1}}, "needs a weight for data_b too"),
        ({"inputs": ["data", "validaton"]}, "did you mean validation"),
        ({"recipe": "grpo", "rewards": {"mine:shrot": 1}}, "did you mean short"),
        ({"per_input": {"validation": {"files": "*"}}}, "not one of the stage's data inputs"),
        ({"per_input": {"data": {"text_field": "a"}}}, "this recipe has no text_field"),
        ({"validate_every": 5}, "needs the input validation"),
        ({"lora": {"rnk": 4}}, "did you mean rank"),
        ({"lora": True, "tensor_parallel": 2}, "lora needs a tensor_parallel of 1"),
        ({"recipe": "grpo", "lora": {"dropout": 0.1}}, "without dropout"),
        ({"recipe": "grpo", "packing": True}, "unknown key"),
        ({"recipe": "grpo", "reward": "json:loads", "rewards": {"json:dumps": 1}}, "not both"),
        ({"recipe": "grpo", "rewards": {"no_colon": 1}}, "no_colon"),
    ],
)
def test_bad_settings_are_refused_before_the_queue(tmp_path, given, message):
    with pytest.raises(CampaignError, match=message):
        plan(tmp_path, **given)


def test_check_tries_lora_targets_on_the_model(tmp_path):
    with pytest.raises(BadInput, match="no linear v_porj; did you mean v_proj"):
        preview_data(plan(tmp_path, lora={"target_modules": ["q_proj", "v_porj"]}))


def test_files_picks_no_training_file_for_validation():
    arguments = catalog.FineTune(files="train*", per_input={"Data-B": {"files": "b*"}})
    assert [arguments.for_input(name).files for name in ("data", "data_b", "validation")] == [
        "train*",
        "b*",
        None,
    ]


def test_training_and_validation_share_no_file_of_a_folder(tmp_path):
    said = []

    def read(name, root, validation):
        return [
            file.path.stem for file in input_files(catalog.FineTune(), name, root, validation, said.append)
        ]

    train, valid = (write_rows(tmp_path / f"{name}.jsonl", [{"text": "a"}]) for name in ("train", "valid"))
    assert read("validation", tmp_path, tmp_path) == ["valid"]
    assert read("data", tmp_path, tmp_path) == read("data", tmp_path, valid) == ["train"]
    assert not any("warning" in line for line in said)
    assert read("data", tmp_path, None) == ["train", "valid"]
    assert read("data", train, train) == ["train"]
    assert "train.jsonl is in both data and validation" in said[-1]
