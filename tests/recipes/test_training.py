"""What each recipe learns, reports and leaves behind."""

import shutil
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from campaign.logs.progress import ProgressReader
from campaign_recipes import catalog, demo
from campaign_recipes.grpo import advantages, clipped_loss, divergence
from campaign_recipes.optimizer import schedule
from tests.recipes.stages import Stage, call_as_it_is, write_rows
from tests.train.toy import flip_bit

pytestmark = pytest.mark.torch

PAIRS = [{"prompt": "up?", "completion": "down"}, {"prompt": "a long left?", "completion": "right"}]


def test_pretraining_lowers_the_loss_and_exports_a_model_that_transformers_opens(pretrained):
    assert pretrained.series()[-1] < pretrained.series()[0] / 2
    assert "built-in demo task" in pretrained.job.log()
    tokenizer = AutoTokenizer.from_pretrained(pretrained.output)
    inputs = tokenizer("é 12=", return_tensors="pt")
    generated = AutoModelForCausalLM.from_pretrained(pretrained.output).generate(**inputs, max_new_tokens=2)
    assert tokenizer.decode(generated[0]).startswith("é 12=")


def test_sft_learns_its_answers_and_evaluate_agrees_with_transformers(tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    tuned = Stage(tmp_path / "sft", "sft", data=data, steps=80, batch_size=2, lr=0.003).run()
    rows = [*PAIRS, {"prompt": "up?", "completion": "sideways"}]
    test = write_rows(tmp_path / "test.jsonl", rows)
    metrics = (
        Stage(tmp_path / "score", "evaluate", model=tuned.output, data=test, batch_size=2).run(2).metrics()
    )
    assert (metrics["accuracy"], metrics["rows"]) == (2 / 3, 3)

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tuned.output),
        AutoTokenizer.from_pretrained(tuned.output),
    )
    total = count = 0
    for row in rows:
        prompt, answer = (
            tokenizer.encode(row["prompt"]),
            tokenizer.encode(row["completion"] + tokenizer.eos_token),
        )
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    assert metrics["loss"] == pytest.approx(total / count, rel=1e-4)


def test_a_new_chat_template_and_its_closing_token_reach_the_export(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}<|pad|>{% endfor %}")
    data = write_rows(
        tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}]
    )
    tuned = Stage(tmp_path, "sft", data=data, steps=1, chat_template=str(template)).run()
    tokenizer = AutoTokenizer.from_pretrained(tuned.output)
    assert tokenizer.chat_template == template.read_text()
    assert tokenizer.pad_token_id in GenerationConfig.from_pretrained(tuned.output).eos_token_id
    assert "not taught to stop" not in tuned.job.log()

    template.write_text("{% for m in messages %}<|pad|>{{ m.content }}{% endfor %}")
    endless = Stage(tmp_path / "endless", "sft", data=data, steps=1, chat_template=str(template)).run()
    assert endless.job.log().count("not taught to stop") == 1


def count_sevens(completion):
    return completion.count("7")


def test_grpo_raises_a_users_reward(tmp_path, pretrained):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "12"}])
    arguments = {
        "steps": 20,
        "batch_size": 2,
        "max_new_tokens": 4,
        "lr": 0.01,
        "reward": f"{__name__}:count_sevens",
    }
    rewards = Stage(tmp_path, "grpo", model=pretrained.output, data=data, **arguments).run().series("reward")
    assert rewards[0] < 1 < 3 < rewards[-1]


def test_a_recipes_checkpoint_is_a_model_input_and_is_verified(tmp_path, pretrained):
    checkpoint = shutil.copytree(pretrained.checkpoints / "step-40", tmp_path / "step-40")
    text = write_rows(tmp_path / "text.jsonl", [{"text": "654321=123456"}])
    stages = [
        Stage(tmp_path / f"of-{model.name}", "evaluate", model=model, data=text)
        for model in (checkpoint, pretrained.output)
    ]
    assert stages[0].run().metrics() == stages[1].run().metrics()
    assert set(stages[0].metrics()) == {"loss", "perplexity", "rows"}

    flip_bit(checkpoint / "__0_0.distcp")
    assert "BadInput: the model input" in stages[0].start().errors()[0]
    assert "CheckpointUnreadable" not in stages[0].job.log()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 40},
        {"model_type": "mixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_architectures_train_and_load_as_transformers_saves_them(tmp_path, config):
    stage = Stage(tmp_path / "new", "pretrain", config=config, steps=2, batch_size=2).run(2, call_as_it_is)
    assert ("router_aux_loss_coef is not applied" in stage.job.log()) == (config["model_type"] == "mixtral")
    resaved = shutil.copytree(stage.output, tmp_path / "resaved")
    AutoModelForCausalLM.from_pretrained(stage.output).save_pretrained(resaved)
    ours, theirs = (
        Stage(tmp_path / f"of-{ranks}", "evaluate", model=model, limit=2, max_new_tokens=2)
        .run(ranks)
        .metrics()
        for ranks, model in [(1, stage.output), (2, resaved)]
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks 1 of the model's weights"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "NaN or infinite at step 1"),
    ],
)
def test_a_broken_model_leaves_neither_checkpoint_nor_export(tmp_path, pretrained, change, message):
    model = shutil.copytree(pretrained.output, tmp_path / "model")
    weights = load_file(pretrained.output / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    change(weights)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    stage = Stage(tmp_path, "sft", model=model, data=write_rows(tmp_path / "pairs.jsonl", PAIRS), steps=1)
    assert message in stage.start().errors()[0]
    assert not stage.output.exists()
    assert not any(stage.checkpoints.iterdir())


def test_every_rank_names_a_bad_row_before_training(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*PAIRS * 50, {"title": "?"}])
    stage = Stage(tmp_path, "sft", data=data, steps=1, batch_size=1)
    assert all(f"{data}:101: it needs `prompt` or `messages`" in line for line in stage.start(2).errors())


def test_the_grpo_objective():
    found = advantages(torch.tensor([[0.1, 0.1, 0.1], [0.0, 1.0, 2.0], [100.0, 110.0, 120.0]]))
    torch.testing.assert_close(found, torch.tensor([[0.0, 0, 0], [-1, 0, 1], [-1, 0, 1]]))

    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    clipped_loss(log_probs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), 0.2).sum().backward()
    assert log_probs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0])

    policy, reference = torch.tensor([0.2, 0.8]), torch.tensor([0.6, 0.4])
    exact = (policy * (policy / reference).log()).sum()
    torch.testing.assert_close((policy * divergence(policy.log(), reference.log())).sum(), exact)


@pytest.mark.parametrize(
    ("name", "middle", "last"),
    [("cosine", 0.55, 0.1), ("linear", 0.55, 0.1), ("constant", 1, 1), ("wsd", 1, 0.1)],
)
def test_schedules(name, middle, last):
    arguments = catalog.FineTune(steps=111, warmup_steps=10, schedule=name)
    assert [schedule(arguments, step, 111) for step in (1, 10, 61, 111)] == pytest.approx(
        [0.1, 1, middle, last]
    )


@pytest.mark.parametrize(
    "given", [{"stepz": 1}, {"steps": True}, {"lr": float("nan")}, {"reward": "no_colon"}, {"group_size": 1}]
)
def test_bad_arguments_are_refused(given):
    with pytest.raises(ValidationError):
        catalog.GRPO.arguments(**given)


def test_the_catalog_and_the_data_stage_need_no_torch():
    code = "import sys, campaign_recipes.catalog, campaign_recipes.demo; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_demo_tests_only_on_digits_that_no_stage_trains_on():
    def multisets(split):
        rows = demo._rows(split, 0)
        return {"".join(sorted(row["text"][:6] if "text" in row else row["prompt"][1:7])) for row in rows}

    assert multisets("test").isdisjoint(multisets("pretrain") | multisets("sft") | multisets("grpo"))


def test_nothing_that_evaluate_logs_is_read_as_training(tmp_path, pretrained):
    log = Stage(tmp_path, "evaluate", model=pretrained.output, limit=2, max_new_tokens=2).run().job.log()
    assert '"loss"' in log
    assert ProgressReader().feed(log.encode()) == []
