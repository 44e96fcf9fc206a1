"""The metrics in trainers' logs."""

import os
from types import SimpleNamespace

import pytest

from campaign.journal.metric_names import reward_name
from campaign.logs.progress import ProgressReader
from campaign.supervisor.output import OutputReader
from campaign.supervisor.step_source import StepSource
from campaign.supervisor.trainer_state import TrainerState


def logged(*chunks):
    found = {}
    reader = ProgressReader(lambda step, values: found.setdefault(step, {}).update(values))
    for chunk in chunks:
        reader.feed(f"{chunk}\n".encode())
    return found


@pytest.mark.parametrize(
    ("text", "step", "values"),
    [
        ("step: 3  loss: 2.5  grad_norm: 1  reward: 0.25  lr: 1e-05", 3, {"reward": 0.25, "lr": 1e-5}),
        (
            "[titan] 2025-01-01 10:00:00,123 - INFO - step: 9 loss: 8.1  memory: 1.5GiB(3.1%)  tps: 12,345",
            9,
            {"memory": 1.5, "tps": 12345},
        ),
        (
            " iteration 7 | elapsed time per iteration (ms): 12.5 | learning rate: 1E-04 | lm loss: 2.5 |",
            7,
            {"elapsed time per iteration (ms)": 12.5, "learning rate": 1e-4},
        ),
        (
            " validation loss at iteration 100 | lm loss value: 2.3E+00 |",
            100,
            {"validation lm loss value": 2.3},
        ),
        ("validate step: 10  loss:  2.1", 10, {"validation loss": 2.1}),
        ("iter 6: loss 1.9, time 62.5ms, mfu 40.5%", 6, {"time": 62.5, "mfu": 40.5}),
        ("step 4: train loss 2.5, val loss 2.7", 4, {"val loss": 2.7}),
        ("step 1/10 | loss 2.3 (+nanz)| 3 ms | 50.5% bf16 MFU | 900 tok/s", 1, {"MFU": 50.5, "tok/s": 900}),
        ("step=8 loss=1\n{'eval_loss': '1.5', 'epoch': 1.0}", 8, {"eval_loss": 1.5, "epoch": 1}),
        ("step=80 loss=1\neval step 3 loss 0.5", 80, {"validation loss": 0.5}),
        ("step=80 loss=1\nval_accuracy: 0.5", 80, {"val_accuracy": 0.5}),
        ("step=80 loss=1\nValidation accuracy: 0.5", 80, {"Validation accuracy": 0.5}),
        ("step=80 loss=1\nval_loss: 3\nval_loss: 2", 80, {"val_loss": 2}),
        ("Epoch 1 step 5/5 loss 2 acc 0.1\nEpoch 2 step 5/5 loss 1 acc 0.5", 5, {"Epoch": 2, "acc": 0.5}),
        ("Epoch 0:  50%|# | 5/10 [00:01<00:01, 1.0it/s, v_num=0, train_loss=3.4, acc=0.5]", 5, {"acc": 0.5}),
        (
            "[step=5/100]\n    optim/lr=0.5\n    throughput/TPS=1,234\nx=1",
            5,
            {"optim/lr": 0.5, "throughput/TPS": 1234},
        ),
        (
            "step:1 - critic/rewards/mean:0.25 - perf/mfu:0.5",
            1,
            {"critic/rewards/mean": 0.25, "perf/mfu": 0.5},
        ),
        ('{"step": 3, "loss": 1, "<é x>": 2, "ok": true, "note": "a: 3"}', 3, {"<é x>": 2}),
    ],
)
def test_a_line_gives_its_metrics(text, step, values):
    assert logged(text) == logged(*text.split("\n")) == {step: values}


@pytest.mark.parametrize(
    "line",
    [
        "rank 0 finished step 5/100 on gpu 3 in 3 s",
        "Namespace(eval_steps=100, val_loss=1.0, lr=0.1)",
        "Saving the checkpoint of step 10 with val_loss 0.5",
        "lr=0.1 batch_size=8",
        "eval_accumulation_steps=4 eval_reward_weight=1",
    ],
)
def test_prose_and_settings_give_none(line):
    assert logged(line) == {}


def test_a_step_that_every_rank_prints_is_told_once():
    told = []
    ProgressReader(lambda *each: told.append(each)).feed(
        b"step 1 loss 2 lr=3\n" * 4 + b"step 2 loss 2 lr=4\n"
    )
    assert told == [(1, {"lr": 3}), (2, {"lr": 4})]


def test_metrics_without_a_step_follow_their_own_loss_however_the_output_is_buffered():
    told = []
    reader = OutputReader(
        SimpleNamespace(write=len),
        SimpleNamespace(feed=lambda *_: None),
        lambda reading: told.append(reading.loss),
        lambda _, values: told.append(values["val_loss"]),
    )
    os.write(reader.sink, b"train_loss 1.0 val_loss 2.0\ntrain_loss 3.0\nval_loss 4.0\ntrain_loss 5.0\n")
    os.close(reader.sink)
    reader.close(writers_are_dead=True)
    assert told == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("counts", "from_log"), [(False, []), (True, [(1, {"acc": 1})])])
def test_the_log_adds_to_a_scripts_own_loop_but_not_to_a_framework(counts, from_log):
    told = []
    source = StepSource(TrainerState(), [], [], pytest.fail, lambda *each: told.append(each))
    source.take_report({"kind": "hello", "name": "it", "can": ["steps"], "counts": counts})
    source.take_report({"kind": "metrics", "step": 1, "values": {"lr": 0.123, "text": "x"}})
    source.take_logged_metrics(1, {"lr": 0.1, "acc": 1})
    assert told == [(1, {"lr": 0.123}), *from_log]


def test_the_reward_is_the_mean_in_training():
    others = ["reward_std", "rewards/format/mean", "validation_reward", "eval_reward", "rewards/chosen"]
    assert reward_name(others) is None
    for name in ("reward", "train/reward", "critic/rewards/mean", "rollout/ep_rew_mean", "mean_reward"):
        assert reward_name([*others, name]) == name
