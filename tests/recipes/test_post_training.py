"""Epochs, mixtures, validation, packing, LoRA and several rewards, together in real stages."""

import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from campaign.logs.steps import parse
from campaign_recipes import loop
from campaign_recipes.model.source import TINY
from tests.recipes.stages import Stage, call, write_rows
from tests.recipes.test_restarts import killed

pytestmark = pytest.mark.torch

# Large enough a vocabulary for the loss to be taken in chunks.
CONFIG = TINY | {"vocab_size": 2100, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
COMMON = {"batch_size": 3, "save_every": 3, "log_every": 1, "validate_every": 3}
SFT = COMMON | {
    "epochs": 2,
    "mixture": {"data": 1, "data_sums": 2},
    "per_input": {"data_sums": {"columns": {"prompt": "sum"}}},
    "lora": {"rank": 3},
    "lr": 0.02,
}
REWARDS = {"tests.recipes.stages:noisy_reward": 1, f"{__name__}:length": -0.5}
GRPO = COMMON | {"steps": 6, "group_size": 3, "max_new_tokens": 3, "kl": 0.1, "rewards": REWARDS}
PRETRAIN = COMMON | {"epochs": 1, "shuffle": True, "mixture": {"data": 1, "data_sums": 2}, "seq_len": 4}


def length(completion):
    return len(completion)


def reporting(recipe, arguments):
    reports = []
    loop.report = reports.append
    call(recipe, arguments)
    return [each for each in reports if each["kind"] == "metrics"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    echoes = [{"prompt": "a" * at, "completion": "b" * at, "text": "ab" * at} for at in range(1, 8)]
    sums = [{"sum": f"{at}+1=", "answer": str(at + 1), "text": f"{at}+1={at + 1}, so"} for at in range(6)]
    parts = {"data": echoes[:4], "data_sums": sums, "validation": echoes[3:]}
    return {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in parts.items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("base"), "pretrain", config=CONFIG, steps=30, lr=0.03).run().output


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base, inputs):
    return Stage(tmp_path_factory.mktemp("tuned"), "sft", model=base, inputs=inputs, **SFT).run(1, reporting)


def test_every_number_is_reported_and_validation_is_not_read_as_training(tuned):
    (reports,) = tuned.job.results()
    steps = [each for each in reports if "loss" in each["values"]]
    assert [each["step"] for each in steps] == list(range(1, 8))  # 2 epochs of 10 rows, 3 at a time
    assert all(each["values"][name] > 0 for each in steps for name in ("lr", "tokens_per_second", "mfu"))
    scores = {each["step"]: each["values"]["validation_loss"] for each in reports if each not in steps}
    assert scores == pytest.approx(tuned.validations(), rel=1e-4)
    assert list(scores) == [3, 6, 7]
    assert scores[7] < scores[3]
    lines = [parse(line) for line in tuned.job.log().splitlines()]
    assert [line.reading.step for line in lines if line] == list(range(1, 8))


def test_the_merged_model_the_adapter_and_the_checkpoint_all_score_as_in_validation(
    tmp_path, tuned, base, inputs
):
    from peft import PeftModel

    tokens = AutoTokenizer.from_pretrained(base)("aabb", return_tensors="pt").input_ids
    start, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tuned.output))
    assert torch.equal(start.lm_head.weight, merged.lm_head.weight)
    assert not torch.allclose(start(tokens).logits, merged(tokens).logits, atol=0.01)
    adapted = PeftModel.from_pretrained(start, tuned.output / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, rtol=1e-4, atol=1e-4)

    for ranks, model in [(1, tuned.output), (2, tuned.checkpoints / "step-7")]:
        stage = Stage(
            tmp_path / str(ranks), "evaluate", model=model, data=inputs["validation"], rewards=REWARDS
        )
        scores = stage.run(ranks).metrics()
        assert scores["loss"] == pytest.approx(tuned.validations()[7], rel=1e-4)
        assert scores["reward"] == scores["reward/noisy_reward"] - scores["reward/length"] / 2


@pytest.mark.parametrize(
    ("recipe", "ranks", "arguments"),
    [
        pytest.param(
            "sft", 2, SFT | {"packing": True, "activation_checkpointing": True}, marks=pytest.mark.slow
        ),
        ("grpo", 1, GRPO | {"per_input": SFT["per_input"], "lora": {"target_modules": "v_proj"}}),
        ("pretrain", 2, PRETRAIN),
    ],
    ids=["sft", "grpo", "pretrain"],
)
def test_all_of_it_resumes_bit_for_bit(tmp_path, tuned, base, inputs, recipe, ranks, arguments):
    model = base if recipe == "sft" else tuned.output
    whole, stage = (Stage(tmp_path / name, recipe, model=model, inputs=inputs, **arguments) for name in "ab")
    whole.run(ranks)
    assert -signal.SIGKILL in stage.start(ranks, killed).join()
    assert stage.run(ranks).series("grad_norm") == whole.series("grad_norm")[3:]
    torch.testing.assert_close(stage.weights(), whole.weights(), rtol=0, atol=0)
    score = "reward" if recipe == "grpo" else "loss"
    assert stage.validations(score) == whole.validations(score) != {}

    if recipe == "sft":  # packed on two ranks, against padded on one
        assert whole.series() == pytest.approx(tuned.series(), rel=1e-4)
        torch.testing.assert_close(whole.weights(), tuned.weights(), rtol=0, atol=1e-3)
    elif recipe == "grpo":
        parts = zip(whole.series("reward/noisy_reward"), whole.series("reward/length"), strict=True)
        assert whole.series("reward") == pytest.approx([a - b / 2 for a, b in parts], abs=1e-3)
        assert whole.series("kl")[0] == 0 < whole.series("kl")[-1]
    else:
        assert len(whole.series()) == 6  # 84 tokens, 3 x 5 at a time


def test_validation_changes_nothing_and_is_scored_again_after_a_kill_in_the_export(
    tmp_path, pretrained, inputs
):
    """The model has dropout."""
    arguments = {"model": pretrained.output, "data": inputs["data"], "steps": 3, "batch_size": 2}
    plain = Stage(tmp_path / "plain", "sft", **arguments).run()
    stage = Stage(tmp_path / "scored", "sft", inputs={"validation": inputs["validation"]}, **arguments).run()
    torch.testing.assert_close(stage.weights(), plain.weights(), rtol=0, atol=0)
    last = stage.validations()[3]
    assert stage.run().validations() == {3: last}
