import math

import pytest

from campaign.logs.progress import ProgressReader, Reading


def bar(n, total, title=""):
    return f"\r{title} {100 * n // total}%|██  | {n}/{total} [00:01<00:04,  1.90it/s]"


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        ("step=10 loss=8.1", Reading(10, 8.1)),
        ("iter=10", Reading(10)),
        ("global_step=50", Reading(50)),
        ("step 5/100", Reading(5, total=100)),
        ("step 5", Reading(5)),
        ("finished step 5/100", Reading(5, total=100)),
        ("rank 0 step 5", Reading(5)),
        ("Step 1,200 | Loss: 2.5 | val_loss 2.9", Reading(1200, 2.5)),
        ("3: [rank3]: \x1b[31mstep: \x1b[1m10  \x1b[32mloss:  8.12  grad_norm:  1.5", Reading(10, 8.12, 1.5)),
        (
            " iteration  729/ 1000 | lm loss: 2.5E+00 | loss scale: 1.0 | grad norm: 0.1 |",
            Reading(729, 2.5, 0.1, 1000),
        ),
        ("[INFO] [logging.py:96:log_dist] [Rank 0] step=20, skipped=0, lr=[0.1]", Reading(20)),
        ("steps: 7 loss: 3.5 iter time (s): 0.5", Reading(7, 3.5)),
        ("[10:00][I][examples/test:12:train] iter=10 loss/mean=9 loss=1.25", Reading(10, 1.25)),
        ('{"loss": -0.5, "step": 3, "grad_norm": 2}', Reading(3, -0.5, 2)),
        ('{"train/global_step": 3, "train/loss": 1.5}', Reading(3, 1.5)),
        ("iter 61204: loss 1.9102, time: 6235.95ms", Reading(61204, 1.9102)),
        ("step 4: train loss 2.5, val loss 2.7", Reading(4, 2.5)),
        ("step=3 loss=inf", Reading(3, math.inf)),
        ("step=3 aux_loss=0.1 loss=2", Reading(3, 2)),
        ("Epoch 2:  50%|# | 5/10 [00:01<00:01, 1.0it/s, train_loss=3.4]", Reading(25, 3.4)),
    ],
)
def test_training_line(line, reading):
    assert ProgressReader().feed(f"{line}\n".encode()) == [reading]


@pytest.mark.parametrize(
    "line",
    [
        "max_steps=1000",
        "save_steps: 50",
        "warmup_steps = 10",
        "  steps: 400",
        "Total optimization steps = 100",
        "Namespace(lr=0.1, step=0)",
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2031 ***",
        "validate step: 10  loss: 3.1",
        "step=10 val_loss=3.1",
        "{'eval_loss': 1.5, 'epoch': 1.0}",
        "{'train_runtime': 12.3, 'train_loss': 0.84}",
        " validation loss at iteration 100 | lm loss value: 2.1 |",
        "Saving checkpoint at step 50",
        "Resuming from step 100 with loss 2.5",
        "Training starts at step 601",
        "time per step: 120",
        "loss scale: 1024",
        bar(1, 4, "Loading checkpoint shards:"),
        bar(1, 4, "Tokenizing train dataset:"),
        bar(1, 4, "Map:"),
        bar(1, 4, "Evaluating:"),
    ],
)
def test_other_line(line):
    assert ProgressReader().feed(f"{line}\n".encode()) == []


def test_nan():
    (reading,) = ProgressReader().feed(b"step: 18  loss:      nan  grad_norm:     NaN\n")
    assert math.isnan(reading.loss)
    assert math.isnan(reading.grad_norm)


def test_hf_trainer_takes_its_step_from_the_training_bar_only():
    reader = ProgressReader()
    log = bar(2, 10) + "\r{'loss': '2.48', 'grad_norm': '1.5', 'epoch': '0.3'}\n" + bar(3, 7) + "\r"
    assert reader.feed(log.encode()) == [Reading(2, total=10), Reading(2, 2.48, 1.5, 10)]
    assert reader.announced == "evaluation"
    assert reader.feed(f"{bar(3, 10)}\r".encode()) == [Reading(3, total=10)]
    assert reader.announced is None


@pytest.mark.parametrize(
    ("log", "announced"),
    [
        ("Saving checkpoint at step 5", "save"),
        ("saving...", "save"),
        ("Training done, saving the model", "save"),
        ("Saving checkpoint\nstep=1 loss=2", "save"),
        ("Saving checkpoint\nstep=2 loss=2", None),
        ("Saving checkpoint\nFinished saving the checkpoint in 3 s", None),
        ("***** Running Evaluation *****", "evaluation"),
        ("step 1: evaluating", "evaluation"),
        ("Starting validation\n{'eval_loss': 1.5}", None),
        ("Compiling each block with torch.compile", "compile"),
        ("save_steps=50 eval_steps=10 compile=True", None),
        ("saving every 50 steps", None),
        ("Saving metrics...", None),
        ("saving training stats", None),
        ("Saving state", "save"),
        ("Validating batch", None),
        ("Validating batch 3/50", "evaluation"),
    ],
)
def test_announced(log, announced):
    reader = ProgressReader()
    reader.feed(f"step=1 loss=2\n{log}\n".encode())
    assert reader.announced == announced


def test_a_flood_is_sampled_but_keeps_its_last_step_and_its_nan_and_later_lines_are_all_read():
    def lines(steps):
        return "".join(f"step: {n}  loss: {'nan' if n == 61_234 else 2.5}\n" for n in steps).encode()

    reader = ProgressReader()
    readings = reader.feed(lines(range(1, 100_001)), now=1000)
    assert [reading.step for reading in readings[:10_000]] == list(range(1, 10_001))
    assert (len(readings) < 20_000, readings[-1].step) == (True, 100_000)
    assert [reading.step for reading in readings if math.isnan(reading.loss)] == [61_234]
    assert len(reader.feed(lines(range(100_001, 101_001)), now=1005)) == 1000


@pytest.mark.parametrize(
    ("lines", "advances"),
    [
        ([bar(n, 80, "Evaluating:") for n in range(1, 6)], 4),
        ([bar(n, 7) for n in range(1, 6)], 4),
        ([f"Uploading a.bin: 1%|# | {n}/80G [00:01<00:01, 1GB/s]" for n in ("900M", "1.1G", "1.2G")], 2),
        ([f"12:00:0{n} eval batch {n} of 50" for n in range(1, 4)], 2),
        ([f"upload: {n}% done" for n in range(1, 4)], 2),
        ([f"Evaluating: {n}it [00:01, 1.0it/s]" for n in range(1, 4)], 2),
        ([bar(n, 2, "Evaluating:") for n in (1, 2, 1, 2)], 2),
        ([f"Evaluating: 50%|# | 40/80 [00:0{n}<00:01, 1.0s/it]" for n in range(5)], 0),
        ([bar(n, 80, "Evaluating:") for n in (7, 5, 7, 5, 7)], 0),
        ([f"waiting for the eval server, try {n}/100" for n in range(5)], 0),
        ([f"still here {n}/100, {n}% of memory used" for n in range(5)], 0),
    ],
)
def test_only_a_bar_that_gets_further_advances(lines, advances):
    reader = ProgressReader()
    reader.feed("\n".join(["step 1/500 loss 2", *lines, ""]).encode())
    assert reader.bar_advances == advances
