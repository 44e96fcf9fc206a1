"""Text that only quotes an error is no evidence, and hides no real error."""

import json
import random
from pathlib import Path

import pytest

from campaign.base.diagnosis import Cause
from campaign.logs.reader import LogReader

STEPS = "step=1 loss=3\nstep=2 loss=2\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
HARMFUL = [
    ECC,
    "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
    "RuntimeError: No CUDA GPUs are available",
    "RuntimeError: CUDA error: unspecified launch failure",
    "NET/IB : Got async event : port error",
    "OSError: [Errno 122] Disk quota exceeded",
    "OSError: [Errno 28] No space left on device",
    "ValueError: Loss is NaN",
    "step 120 loss: nan",
    "srun: error: Node failure on a1",
]
FORMS = [
    lambda text: f"Sample: Q: it prints {text}, why? A: Reset it.",
    lambda text: f"eval 'How do I fix {text}?' -> 'Reset it.'",
    lambda text: json.dumps({"id": 3, "body": f'It\'s "{text}"\nagain'}),
    lambda text: repr({"messages": [{"role": "user", "content": text}]}),
    lambda text: f"Sample completion:\nI got this:\n{text}\nTry again.",
    lambda text: f"=== Prompt 7 ===\n{TRACEBACK}{text}\nWhat now?",
    lambda text: f"patterns:\n  - {text}",
    lambda text: f"│ {text} │ 0.5 │",
    lambda text: f"WARNING: if you see {text}, reset the GPU",
]
ENDINGS = [("", 0), ("", 75), ("", 124), ("", 137), ("", 143), (f"{TRACEBACK}KeyError: 'x'\n", 1)]


def diagnose(log, exit_code):
    reader = LogReader(["a1"])
    reader.feed(log.encode())
    return reader.diagnose(exit_code)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form("X")[:20])
def test_a_quoted_error_changes_no_diagnosis(form):
    for ending, exit_code in ENDINGS:
        plain = diagnose(STEPS + ending, exit_code)
        for message in HARMFUL:
            found = diagnose(f"{STEPS}{form(message)}\n{ending}", exit_code)
            assert (found.cause, found.blame) == (plain.cause, ()), (message, exit_code, found.reason)


def test_a_sample_hides_no_real_traceback():
    for form in FORMS:
        found = diagnose(f"{STEPS}{form('a story')}\n{TRACEBACK}{ECC}\nCompile with X to debug.\n", 1)
        assert found.blame == ("a1",), form("X")


def test_a_sample_before_a_labelled_log_blames_nobody_new():
    chance = random.Random(3)
    for line in (Path(__file__).parent / "cases" / "failures.jsonl").read_text().splitlines():
        case = json.loads(line)
        reader = LogReader(case["hosts"], case["ranks_per_host"])
        reader.feed(f"0: {chance.choice(FORMS[:4])(chance.choice(HARMFUL))}\n{case['log']}".encode())
        assert set(reader.diagnose(case["exit_code"]).blame) <= set(case["blame"]), case["id"]


@pytest.mark.parametrize(
    ("sample", "cause"),
    [("Completion:\nOnce upon a time\n", Cause.BAD_HOST), ("Completion:\n", Cause.UNEXPLAINED)],
)
def test_a_pause_ends_a_sample_that_has_begun(sample, cause):
    reader = LogReader(["a1"])
    reader.feed((STEPS + sample).encode(), now=100)
    reader.feed(f"{ECC}\n".encode(), now=110)
    assert reader.diagnose(124).cause is cause
