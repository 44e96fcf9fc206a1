"""Runs that look odd and are healthy, each beside the fault that it resembles."""

import functools
import json
import math
import random
from pathlib import Path

import pytest

from campaign.guard.follower import LossFollower
from campaign.guard.named import NamedLosses
from campaign.logs.progress import ProgressReader, Reading
from campaign.report.columns import Choice
from campaign.report.curves import read_curve
from campaign.report.replay import replay_curve
from campaign.spec.stage import GuardSettings


@functools.cache
def noise(step):
    return random.Random(step).gauss(0, 0.02)


def falling(step):
    return 2 + 6 / (1 + step / 60) + noise(step)


@pytest.fixture
def rollbacks(tmp_path):
    """The steps that a replay goes back to, given the text that each step prints."""

    def replay(text, steps=range(1, 2001), header=""):
        (tmp_path / "log").write_text(header + "".join(f"{text(step)}\n" for step in steps))
        verdicts = replay_curve(read_curve(tmp_path / "log", Choice()), GuardSettings())["verdicts"]
        return [verdict["to_step"] for verdict in verdicts if verdict["action"] == "rollback"]

    return replay


@pytest.mark.parametrize("every", [4, 20])
@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("", "step: {0} reward: {1} loss: {2}"),
        ("", "{{'loss': {2}, 'rewards/mean': {1}, 'reward_std': 3, 'step': {0}}}"),
        ("", "step {0} | loss {2}\nstep {0}/2000 | mean return {1}"),
        ("step,train/reward,loss\n", "{0},{1},{2}"),
    ],
)
def test_a_loss_may_rise_with_the_reward_but_not_against_it(rollbacks, header, form, every):
    def run(reward):
        def line(step):
            return form.format(step, reward(step), (1 + step / 300) * (1 + 3 * noise(step)))

        return rollbacks(line, range(every, 2001, every), header)

    assert run(lambda step: step / 10) == []
    assert run(lambda step: step / 2000 + 10 * noise(-step - 5000)) == []
    assert run(lambda step: -step / 10)
    assert run(lambda step: 1)


@pytest.mark.parametrize("bad", [math.nan, 500])
def test_no_reward_excuses_a_blow_up(rollbacks, bad):
    assert rollbacks(lambda s: f"step: {s} reward: {s} loss: {bad if s > 1500 else 2}") == [1500]


@pytest.mark.parametrize("counter", [lambda s: s, lambda s: s - 1000, lambda s: s // 5])
@pytest.mark.parametrize("form", ["[{0}] step: {1} loss: {2}", "0: 12:00:01 INFO step={1} {0} loss={2}"])
def test_named_losses_are_judged_apart(rollbacks, form, counter):
    def run(policy=0, critic=0):
        def lines(step):
            late = step > 1600
            first = form.format("policy", step, falling(step) / 4 + (policy if late else 0))
            second = form.format("critic", counter(step), falling(abs(step - 1000)) + (critic if late else 0))
            return f"{first}\n{second}" if step > 1000 else first

        return rollbacks(lines, range(5, 2001, 5))

    assert run() == []
    for fault in ({"policy": 1}, {"critic": 3}, {"critic": math.nan}):
        (to_step,) = run(**fault)
        assert 1450 <= to_step <= 1600


def test_one_loss_keeps_its_name_across_ranks_hosts_and_days():
    lines = [
        "x1001c0s0b0n0.hsn.cm.example 3: [rank3]: Mon Dec 31 11:59:59 PM INFO step=9 lr=1e-05 loss=2",
        "nid0042 17: [rank17]: Tue Jan 01 12:00:01 AM WARNING step=10 lr=0.001 loss=2",
        "Epoch 3:  50%|## | 5/10 [00:01<00:01, 1.0s/it, loss=3.4]",
    ]
    assert [reading.name for reading in ProgressReader().feed("\n".join([*lines, ""]).encode())] == [""] * 3


def test_a_doubt_on_a_loss_that_is_no_longer_logged_ends():
    guard = NamedLosses(GuardSettings())
    for step in range(1, 1050):
        guard.observe(step, 9.0 if step > 1000 else 2.0, name="warmup")
    assert guard.trusted_until == 1000
    for step in range(1050, 1800):
        guard.observe(step, 2.0, name="main")
    assert (guard.trusted_until, guard.finish()) == (None, None)


def test_one_high_reading_in_a_sparse_noisy_log_is_no_climb(rollbacks):
    def run(*bump):
        losses = [2 + 3.5 * noise(index) for index in range(50)] + [1.94, *bump, 2.05, 2.0, 1.98, 2.02]
        return rollbacks(lambda step: f"step:{200 * step + 200} loss:{losses[step]}", range(len(losses)))

    assert run(2.03, 2.17, 2.76) == []
    assert run(2.2, 2.76, 3.4)


SAMPLES = [
    "Sample: Q: my training prints step 120 loss: nan after a while, why? A: Lower the learning rate.",
    "my training prints step 9999 loss: nan after a while",
    "generated_text: loss: nan",
    """{"prompt": "It says step: 2001 loss: nan.", "completion": "Lower the rate."}""",
    "['What does step 3, loss: inf mean?']",
    "Sample completion:\nThe log ends:\nstep: 5000 loss: nan\nstep: 5001 loss: nan\nTry again.",
    "=== Response ===\nloss = nan",
    "```\nstep: 7 loss: 90\n```",
]


@pytest.mark.parametrize("chunk", [7, 1 << 20])
@pytest.mark.parametrize("sample", SAMPLES)
def test_quoted_text_is_no_reading(sample, chunk):
    log = "".join(f"step: {step} loss: 2\n{sample}\n" for step in range(1990, 2001)).encode()
    reader = ProgressReader()
    readings = [each for at in range(0, len(log), chunk) for each in reader.feed(log[at : at + chunk])]
    assert [(each.step, each.loss) for each in readings] == [(step, 2) for step in range(1990, 2001)]


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_real_nan_among_samples_is_still_rolled_back(rollbacks, sample):
    def text(step):
        return f"step: {step} loss: {'nan' if step > 150 else 2}\n{sample}"

    assert rollbacks(text, range(100, 200)) == [150]


@pytest.mark.parametrize(
    "line",
    [
        "step 5 | samples: 512 | response length: 80 | loss 2",
        "{'prompt': 'Why is step 3 loss: nan?', 'step': 5, 'loss': '2'}",
        '{"level": "INFO", "message": "step: 5 loss: 2"}',
        "step 5 loss 2 sample: the loss: nan",
    ],
)
def test_a_trainers_own_words_beside_a_quote_are_read(line):
    assert [(each.step, each.loss) for each in ProgressReader().feed(f"{line}\n".encode())] == [(5, 2)]


def live_through(*attempts, steps=3000):
    """Each attempt adds its own function of the step to the loss. Checkpoints come every 500 steps."""
    start, snapshot, story = 0, None, []
    for extra in attempts:
        guard = NamedLosses(GuardSettings(), snapshot)
        guard.rewind(start)
        said = [guard.observe(step, falling(step) + extra(step)) for step in range(start + 1, steps + 1)]
        for verdict in filter(None, [*said, guard.finish()]):
            if verdict.accepted or verdict.action == "rollback":
                story.append("accepted" if verdict.accepted else "rollback")
                start = start if verdict.accepted else verdict.to_step // 500 * 500
        if story[-1] == "accepted":
            break
        snapshot = json.loads(json.dumps(guard.snapshot()))
    return story


def jump(height, at=1500):
    return lambda step: height if step > at else 0


@pytest.mark.parametrize(
    "rise", [jump(0.35), jump(1, at=1733), jump(1, at=2850), lambda s: min(max(0, s - 1500) / 500, 1)]
)
def test_a_moderate_rise_that_returns_unchanged_is_accepted(rise):
    assert live_through(rise, rise, rise) == ["rollback", "accepted"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (jump(8), jump(8)),
        (jump(math.nan), jump(math.nan)),
        (jump(0.4), jump(1.5)),
        (jump(1), jump(1, at=2200)),
        (lambda s: max(0, s - 1500) / 300,) * 2,
        (lambda s: max(0, s - 1500) / 1000,) * 2,
        (lambda s: 8 if s > 1500 and s % 50 < 20 else 0,) * 2,
    ],
    ids=["severe", "NaN", "higher", "elsewhere", "climbs past moderate", "still climbs at the end", "spikes"],
)
def test_any_other_rise_is_rolled_back_again(first, second):
    assert live_through(first, second) == ["rollback", "rollback"]


def test_the_guard_still_watches_after_it_has_accepted_a_rise():
    def rises(step):
        return jump(0.5)(step) + jump(3, at=2400)(step)

    assert live_through(rises, rises) == ["rollback", "accepted", "rollback"]


def test_a_memory_of_version_1_goes_on():
    """It was stored at step 1,100 of a run whose loss had risen from 2 to 3 after step 1,000."""
    guard = NamedLosses(GuardSettings(), json.loads(Path(__file__).with_name("version-1.json").read_text()))
    guard.rewind(1100)
    assert guard.trusted_until == 950
    said = [guard.observe(step, 3.0, 1.0, name="lm") for step in range(1150, 1400, 50)]
    assert [(verdict.action, verdict.to_step) for verdict in said if verdict] == [("rollback", 950)]


@pytest.mark.parametrize(
    ("extra", "checkpoints", "accepted", "to_step"),
    [
        (jump(1, at=900), [1000, 1500], 1, None),
        (jump(1, at=1850), [], 1, None),
        (jump(1, at=900), [500, 1000], 0, 900),
        (jump(9, at=900), [1000], 0, 900),
        (lambda step: jump(1, at=900)(step) + jump(math.nan, at=1600)(step), [1000, 1500], 1, 1600),
    ],
)
def test_a_moderate_rise_with_no_checkpoint_before_it_is_accepted(extra, checkpoints, accepted, to_step):
    follower = LossFollower(GuardSettings(), None, 0)
    for step in range(10, 2001, 10):
        newest = max((saved for saved in checkpoints if saved < step), default=0)
        follower.take(Reading(step, falling(step) + extra(step)), newest)
    follower.finish(True, checkpoints)
    assert sum(notice.accepted for notice in follower.notices) == accepted
    assert (follower.divergence and follower.divergence.to_step) == to_step
