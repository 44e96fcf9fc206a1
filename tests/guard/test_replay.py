import json
import math
import subprocess
import sys

import pytest

from benchmarks import guard_shapes as shapes
from campaign.base.errors import BadInput
from campaign.report.columns import Choice
from campaign.report.curves import Curve, read_curve
from campaign.report.replay import replay_curve
from campaign.spec.guard import guard_settings
from campaign.spec.stage import GuardSettings

EXPECTED = [(1000, 2.5, None), (1010, 2.25, None)]
FILES = {
    "plain": "step,loss\n1000,2.5\n1010,2.25\n",
    "european": "Step;Train Loss\r\n1.000;2,5\r\n1.010;2,25\r\n",
    "quoted commas": 'iteration,lm loss\n"1,000","2,5"\n"1,010","2,25"',
    "tabs and gaps": "global_step\ttrain/loss\teval/loss\n1000\t2.5\t\n1005\t\t9\n\n1010\t2.25\t\n",
    "aligned": "  step    loss\n  1000    2.5\n  1010    2.25\n",
    "markdown": "| step | loss |\n|---|---|\n| 1000 | 2.5 |\n| 1010 | 2.25 |\n",
    "title and totals": "Loss of run 7\n\nstep,loss\n1000.0,2.5\nstep,loss\n1010.0,2.25\nTotal,4.75\n",
    "wandb": '"Step","eval-2 - train/loss","eval-2 - train/loss__MIN"\n"1000","2.5","1"\n"1010","2.25","1"\n',
    "wandb history": "_step,trainer/global_step,train_loss_step,loss_scale\n1,1000,2.5,8\n2,1010,2.25,8\n",
    "tensorboard": "Wall time,Step,Value\n1.7e9,1000,2.5\n1.7e9,1010,2.25\n",
    "tensorboard json": "[[1.7e9, 1000, 2.5], [1.7e9, 1010, 2.25]]",
    "jsonl": '{"lr": 1}\n{"step": 1000, "m": {"loss": 2.5}}\n{"step": 1010, "m": {"loss": 2.25}}\n{"step": 1',
    "trainer state": '{\n"log_history": [{"step": 1000, "loss": 2.5}, {"step": 1010, "loss": 2.25},\n'
    '{"step": 1010, "eval_loss": 9}, {"step": 1010, "train_loss": 7}]}',
    "log": "starting, step by step\n1, 2\nstep: 1000  loss: 2.5\nstep: 1010  loss: 2.25",
}


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", **choice):
        (tmp_path / "curve").write_bytes(text.encode(encoding))
        return read_curve(tmp_path / "curve", Choice(**choice))

    return read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FILES)
def test_every_form_reads_alike(read, form, encoding):
    assert read(FILES[form], encoding).readings == EXPECTED


def test_nan_is_a_value_and_an_empty_cell_is_not(read):
    readings = read("step,loss,grad_norm\n1,NaN,1\n2,,\n3,-Infinity,inf\n4,N/A,\n").readings
    assert str(readings) == str([(1, math.nan, 1.0), (3, -math.inf, math.inf)])


def test_rows_are_counted_without_steps(read):
    assert read("loss\n3\n2\n") == Curve([(1, 3.0, None), (2, 2.0, None)], "loss", numbered=False)


def test_a_named_column_settles_doubt(read):
    text = "Schritt,a - loss,b - loss,b - grad_norm\n7,1,2,3\n"
    assert read(text, loss="b - loss", step="schritt").readings == [(7, 2.0, 3.0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no loss was found"),
        ("step,loss\n", "no loss was found"),
        ("step,a - loss,b - loss\n1,2,3\n", "--column, among 'a - loss', 'b - loss'"),
        ("step,reward\n1,2\n", "--column, among step, reward"),
        ("step,loss\n1,2\n2,oops\n", "line 3: 'oops' is not a number"),
        ("step,loss\n1,2,5\n", "line 2: it has more cells"),
        ("step,loss\n0.5,2\n", "not a whole number"),
        ("PK\x03\x04", "export the curve as CSV"),
    ],
)
def test_a_doubtful_file_is_refused(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def rollbacks(curve):
    verdicts = replay_curve(Curve([(*each, None) for each in curve], "loss", True), GuardSettings())[
        "verdicts"
    ]
    return [verdict["to_step"] for verdict in verdicts if verdict["action"] == "rollback"]


def test_each_episode_is_rolled_back_once():
    flat = [(step, 2.0) for step in range(0, 6000, 10)]
    twice = shapes.overlay(flat, lambda loss, t: 5.0 if t < 900 else loss if t < 3000 else math.nan, 1001)
    assert rollbacks(twice) == rollbacks(twice[::-1]) == [1000, 4000]


def test_a_restart_in_the_file_ends_the_episode():
    def run(start, onset):
        return [(step, math.nan if step > onset else 2.0) for step in range(start, onset + 300, 10)]

    assert rollbacks(run(0, 1000) + run(1010, 1100)) == [1000, 1100]


def test_settings_are_read_as_in_a_campaign_file():
    assert guard_settings(["patience=500", "guard.rise=20%", "kind=grpo"]) == GuardSettings(
        patience=500, rise=0.2, kind="policy"
    )
    with pytest.raises(BadInput, match="did you mean patience"):
        guard_settings(["patiance=5"])


def test_the_command_exits_0_on_a_rollback(tmp_path):
    (tmp_path / "c.csv").write_text("step,loss\n1,2\n2,nan\n3,2\n")
    command = [sys.executable, "-m", "campaign", "replay", tmp_path / "c.csv", "--json", "--set", "skips=0"]
    [verdict] = json.loads(subprocess.check_output(command))["verdicts"]
    assert verdict == {"step": 2, "action": "rollback", "to_step": 1, "reason": verdict["reason"]}
