from pathlib import Path

import pytest

from campaign.forecast.abilities import abilities_of
from campaign.spec.load import load_plan

ROOT = Path(__file__).parents[2]
TRAINER = "from transformers import (\n    Trainer,\n    TrainingArguments,\n)\n"


@pytest.fixture
def abilities(tmp_path):
    def of(keys, script=None, said=None):
        if script is not None:
            (tmp_path / "train.py").write_text(script)
        (tmp_path / "run.sh").write_text("torchrun train.py\nbash run.sh\n")
        (file := tmp_path / "c.yaml").write_text(f"site: slurm\nstages:\n  a: {{nodes: 4, {keys}}}\n")
        return abilities_of(load_plan(file).stages["a"], tmp_path, said)

    return of


@pytest.mark.parametrize(
    ("example", "kind"),
    [
        ("hf-trainer", "ordered"),
        ("trl", "ordered"),
        ("lightning", "ordered"),
        ("torchtitan", "ordered"),
        ("deepspeed", "own"),
        ("accelerate", "own"),
        ("megatron", "own"),
    ],
)
def test_the_examples_are_told_apart(example, kind):
    plan = load_plan(ROOT / "examples" / example / f"{example}.yaml")
    found = abilities_of(list(plan.stages.values())[-1], plan.folder)
    assert found.kind == kind
    assert "not found" not in found.source


@pytest.mark.parametrize(
    ("keys", "script", "kind"),
    [
        ("command: python train.py", TRAINER, "ordered"),
        ("command: [python, -m, train]", "import torch", "own"),
        ("command: bash run.sh", "import torch", "own"),
        ("command: python train.py, adapter: off", TRAINER, "own"),
        ("command: python train.py, checkpoints: {pattern: 'c{step}.pt'}", TRAINER, "own"),
        ("command: python train.py, adapter: hf", "import my_trainer", "ordered"),
        ("command: python train.py, adapter: off", "saver = Checkpointer(model)", "ordered"),
        ("command: python absent.py", None, "ordered"),
        ("recipe: pretrain, with: {shards: 2}", None, "replicas"),
        ("recipe: pretrain, with: {shards: 2, tensor_parallel: 2}", None, "mirror"),
        ("command: python train.py, checkpoints: {on_failure: true}", TRAINER, "replicas"),
        ("command: python train.py, checkpoints: {on_failure: true}", "import lightning as L", "ordered"),
        ("recipe: pretrain, with: {shards: 2}, checkpoints: {on_failure: false}", None, "ordered"),
        ("recipe: pretrain", None, "mirror"),
    ],
)
def test_before_a_run_it_goes_by_the_stage_and_its_script(abilities, keys, script, kind):
    assert abilities(keys, script).kind == kind


def test_a_script_may_follow_the_jobs_variables_or_its_signal(abilities):
    found = abilities("command: python train.py --every $CAMPAIGN_CHECKPOINT_SECONDS", "")
    assert (found.interval, found.when_asked) == ("launch", "ignores")
    found = abilities("command: python train.py, signal: SIGUSR1", "")
    assert (found.interval, found.when_asked) == ("own", "saves")


def test_what_the_trainer_said_overrules_its_script(abilities):
    assert abilities("command: python train.py", "", said=("save", "save-on-failure")).kind == "replicas"
    found = abilities("command: python train.py", TRAINER, said=("steps", "leave"))
    assert (found.kind, found.when_asked) == ("own", "leaves")
