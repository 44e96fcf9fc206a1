"""The step lines of common trainers, composed from their format strings, and what only looks like them."""

import math
import random

import pytest

from campaign.logs.progress import ProgressReader, Reading
from campaign.report.columns import Choice
from campaign.report.curves import read_curve

FORMATS = {
    "llm.c": (
        "step   40/900 | loss 2.500000 (+0.31z)| norm 0.5000 (-1.20z)| lr 6.00e-04 | 301.20 ms",
        0.5,
        900,
    ),
    "llm.c main.log": ("s:40 trl:2.5000 lr:0.000010 norm:0.50", 0.5, None),
    "modded-nanogpt": ("step:40/900 train_loss:2.5000 train_time:812ms step_avg:20.30ms", None, 900),
    "nanochat": ("step 00040/00900 (4.44%) | loss: 2.500000 | lrm: 1.00 | dt: 480.11ms", None, 900),
    "litgpt": (
        "Epoch 1 | iter 160 step 40 | loss train: 2.500, val: n/a | iter time: 90 ms",
        None,
        None,
    ),
    "fairseq": ("INFO | train_inner | epoch 002:   10 / 30 loss=2.5, num_updates=40, gnorm=0.5", 0.5, None),
    "timm": ("Train: 3 [  40/900 (  4%)]  Loss: 2.50 (2.61)  Time: 0.310s,  825.81/s", None, 900),
    "torchvision": ("Epoch: [3]  [ 40/900]  eta: 0:04:11  lr: 0.1  loss: 2.5000 (2.6100)", None, 900),
    "mmengine": (
        "01/29 21:35:34 - mmengine - INFO - Iter(train) [ 40/900]  lr: 9e-05  loss: 2.5000",
        None,
        900,
    ),
    "mmengine by epoch": (
        "01/29 21:35:34 - mmengine - INFO - Epoch(train)  [2][ 40/900]  loss: 2.5",
        None,
        900,
    ),
    "MaxText": ("completed step: 40, seconds: 1.204, TFLOP/s/device: 150.2, loss: 2.500", None, None),
    "Keras": (" 40/900 ━━━━━━━━━━━━━━━━━━━━ 3s 2ms/step - accuracy: 0.3100 - loss: 2.5000", None, 900),
    "NeMo": (
        "Training epoch 0, iteration 40/899 | lr: 1e-05 | global_step: 40 | reduced_train_loss: 2.5",
        None,
        None,
    ),
    "torchtune": ("1|40|Loss: 2.5:   4%|▍   | 40/900 [00:20<07:10,  2.00it/s]", None, 900),
    "OpenRLHF": (
        "Train step of epoch 0:   4%|▍ | 40/900 [00:20<07:10, 2.0it/s, gpt_loss=2.5]",
        None,
        None,
    ),
    "verl": (
        "(TaskRunner pid=71) step:40 - actor/kl_loss:np.float64(0.1) - actor/pg_loss:np.float64(2.5) - "
        "actor/grad_norm:np.float64(0.5) - training/global_step:40 - timing_s/step:12.5",
        0.5,
        None,
    ),
    "Lightning with no length": ("Epoch 0: |     | 40/? [00:04<00:00,  9.1it/s, train_loss=2.5]", None, None),
    "tqdm with no length": ("40it [00:04,  9.10it/s, loss=2.5]", None, None),
    "OLMo-core": (
        "2031-03-02 04:11:07.101\tn1:0\tolmo_core.train.callbacks.console_logger:67\tINFO\t"
        "[step=40/900,epoch=1]\n    optim/total grad norm=0.5000\n    optim/step skipped=0\n"
        "    train/CE loss=2.500\n    train/PPL=12\n    train/Z loss=0.0012\n    train/router Z loss=0.02\n"
        "[eval=lm,step=5/75]\n    eval/lm/dolma_common-crawl-validation/CE loss=3.1",
        0.5,
        900,
    ),
    "OLMo": ("[step=40/900]\n    train/CrossEntropyLoss=2.500\n    optim/total_grad_norm=0.5", 0.5, 900),
    "Composer": ("[batch=40/900]:\n\t Train time/batch: 39\n\t Train loss/train/total: 2.5000", None, 900),
    "bare": ("40/900 train_loss: 2.5000 train_time: 0.9m", None, 900),
    "bare behind labels": ("3: [2031-03-02 04:11:07][INFO] [40/900] loss=2.5 val_loss=2.9", None, 900),
    "batch": ("epoch 1/3, batch 40/900, loss 2.5", None, 900),
    "it": ("it 40 | loss 2.5", None, None),
    "iter_num": ("{'iter_num': 40, 'loss': 2.5}", None, None),
}


def read(*lines, seconds_apart=0):
    reader = ProgressReader()
    return [
        reading
        for count, line in enumerate(lines)
        for reading in reader.feed(f"{line}\n".encode(), now=count * seconds_apart)
    ]


@pytest.mark.parametrize("trainer", FORMATS)
def test_a_trainers_line(trainer):
    line, grad_norm, total = FORMATS[trainer]
    assert read(line) == [Reading(40, 2.5, grad_norm, total)]


@pytest.mark.parametrize("trainer", ["verl", "llm.c main.log", "OLMo-core", "Composer", "bare"])
def test_its_nan(trainer):
    line = FORMATS[trainer][0].replace("2.5000", "nan").replace("2.500", "nan").replace("2.5", "nan")
    (reading,) = read(line)
    assert (reading.step, math.isnan(reading.loss)) == (40, True)


@pytest.mark.parametrize("trainer", ["OLMo-core", "OLMo", "Composer"])
def test_metrics_below_a_step_join_it_wherever_the_output_is_cut(trainer):
    text, grad_norm, total = FORMATS[trainer]
    data, chance = f"{text}\n".encode(), random.Random(0)
    for cut in chance.sample(range(len(data)), 30):
        reader = ProgressReader()
        readings = reader.feed(data[:cut]) + reader.feed(data[cut:])
        assert {reading.step for reading in readings} == {40}
        assert readings[-1] == Reading(40, 2.5, grad_norm, total)


@pytest.mark.parametrize(
    "line",
    [
        "12/25/2031 loss 2.5",
        "2031/03/02 loss 2.5",
        "[03/12 16:00:01] loss 2.5",
        "shard 3/8 loss 2.5",
        "rank 3/8: loss 2.5",
        "Epoch 3/10 loss 2.5",
        "Epoch [3/10], Loss: 2.5",
        "loss 2.5 accuracy 45/64",
        "45/64 correct, loss 2.5",
        "mem 31.5/80.0 GB loss 2.5",
        "31/80 GB loss 2.5",
        "data/3/8 loss 2.5",
        "batch=32 loss=2.5",
        "Test: [ 40/900]  Loss: 2.5",
        "Iter(val) [40/900]  loss: 2.5",
        "500/20000",
        "500/20000 val_loss: 3.1",
        "Downloading 3/8 files",
        "[3/8] c++ -c fused_adam.cpp",
        "40it [00:04,  9.10it/s]",
        "Loading train shards: 40it [00:04,  9.10it/s]",
        "Validation: |     | 40/? [00:04<00:00,  9.1it/s]",
        "[Eval batch=40/900] Eval on eval data",
        "s:40 tel:2.5",
        "    max_grad_norm=1.0",
    ],
)
def test_what_is_no_step(line):
    assert [reading.step for reading in read(line) if reading.step is not None] == []


def test_a_counter_that_stands_still_stops_numbering_the_lines():
    losses = [f"[0/8] loss {3 - count / 10}" for count in range(3)]
    assert [(each.step, each.total) for each in read(*losses)] == [(0, None), (None, None), (None, None)]
    slow = read("1/800 loss 3", "2/800 loss 2.9", "2/800 loss 2.8", "2/800 loss 2.7", seconds_apart=4)
    assert [reading.step for reading in slow] == [1, 2, 2, None]


@pytest.mark.parametrize("line", ["Train: {} [{}/100] Loss: 2.5", "epoch {0} batch {1}/100 loss 2.5"])
def test_a_counter_that_starts_over_is_counted_on_and_tells_no_total(line):
    readings = read(*(line.format(epoch, batch) for epoch in range(3) for batch in (10, 50, 90)))
    assert [each.step for each in readings] == [10, 50, 90, 110, 150, 190, 210, 250, 290]
    assert all(each.more_epochs for each in readings)


def test_a_vague_name_counts_once_it_has_risen():
    assert [each.step for each in read(*(f"Batch {n}, Loss: 2.5" for n in (10, 20, 30)))] == [None, 20, 30]


def test_a_named_step_goes_before_a_bare_counter():
    assert [each.step for each in read("step 700 loss 2.5", "3/8 loss 2.4", "4/8 loss 2.3")] == [
        700,
        None,
        None,
    ]


@pytest.mark.parametrize(
    "line", ["{0}/20000 train_loss: 3.1 train_time: 0.9m", "s:{0} trl:3.1 lr:0.1 norm:1.2"]
)
def test_a_log_is_replayed_by_its_own_steps(tmp_path, line):
    lines = [line.format(step) for step in range(500, 5000, 500)]
    lines.insert(4, "layer_loop:enabled step:2100 frac:0.350")
    (tmp_path / "log").write_text("\n".join(lines))
    steps = [step for step, _, _ in read_curve(tmp_path / "log", Choice()).readings]
    assert steps == list(range(500, 5000, 500))


def test_levanters_rounded_count_is_no_step_but_its_loss_is_read():
    line = "Progress on:train 1.23kit/30.0kit rate:1.2s/it remaining:9:35:24 elapsed:24:36 postfix:loss=2.5"
    assert read(line) == [Reading(None, 2.5)]
