"""Whole logs with known answers."""

import json
import random
from pathlib import Path

import pytest

from campaign.base.diagnosis import Cause
from campaign.logs.progress import ProgressReader
from campaign.logs.reader import LogReader

FOLDER = Path(__file__).parent / "cases"
CASES = [
    json.loads(line) for file in sorted(FOLDER.glob("*.jsonl")) for line in file.read_text().splitlines()
]
ADDRESSES = {f"10.77.0.{10 + n}": f"sl{n}" for n in range(1, 5)}


def diagnose(case, chunks):
    reader = LogReader(case["hosts"], case["ranks_per_host"])
    for chunk in chunks:
        reader.feed(chunk)
    return reader.diagnose(case["exit_code"])


def cut(data, chance):
    ends = sorted(chance.sample(range(len(data) + 1), min(len(data), 12)))
    return [data[start:end] for start, end in zip([0, *ends], [*ends, len(data)], strict=True)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_labelled_log(case):
    diagnosis = diagnose(case, [case["log"].encode()])
    assert diagnosis.scope in (case["scope"], *case["also_ok"])
    assert set(diagnosis.blame) == set(case["blame"])
    assert bool(diagnosis.blame) == (diagnosis.cause in (Cause.BAD_HOST, Cause.LONE_RANK))


@pytest.mark.parametrize(
    ("name", "nodes", "culprit"),
    [
        ("rank-killed", 3, "sl2"),
        ("rank-killed-kill-on-bad-exit", 3, "sl2"),
        ("rank-killed-4-nodes", 4, "sl3"),
        ("rank-stopped", 3, "sl2"),
        ("frozen", 3, "sl2"),
        ("frozen-rank0", 3, "sl1"),
        ("cut", 3, "sl2"),
        ("power-loss", 3, "sl2"),
        ("power-loss-4-nodes-slurm-notices", 4, "sl3"),
        ("ifname-loopback", 2, None),
        ("ifname-missing", 2, None),
        ("healthy", 2, None),
    ],
)
def test_real_slurm_log(name, nodes, culprit):
    reader = LogReader([f"sl{n + 1}" for n in range(nodes)], addresses=ADDRESSES)
    reader.feed((FOLDER / "slurm-logs" / f"{name}.log").read_bytes())
    assert reader.diagnose(None).blame == ((culprit,) if culprit else ())


def test_chunking_does_not_matter():
    chance = random.Random(1)
    for case in CASES:
        data = (chance.choice(CASES)["log"] + "x" * chance.choice((0, 9000)) + case["log"]).encode()
        chunks = cut(data, chance)
        assert diagnose(case, chunks) == diagnose(case, [data])
        reader = ProgressReader()
        assert repr([each for chunk in chunks for each in reader.feed(chunk)]) == repr(
            ProgressReader().feed(data)
        )


def test_colour_line_endings_and_invalid_bytes_do_not_matter():
    for case in CASES:
        data = case["log"].encode()
        noisy = b"\xff\xfe\n" + data.replace(b": ", b"\x1b[0m: \x1b[1;31m").replace(b"\n", b"\r\n")
        assert diagnose(case, [noisy.rstrip()]) == diagnose(case, [data])


def test_mangled_logs_never_crash_or_blame_a_stranger():
    chance = random.Random(2)
    lines = [line.encode() for case in CASES for line in case["log"].splitlines()]
    with_hosts = [case for case in CASES if case["hosts"]]
    for _ in range(300):
        case = chance.choice(with_hosts) | {"exit_code": chance.choice((0, 1, 124, 143, None))}
        data = bytearray(b"\n".join(chance.sample(lines, 12)))
        for _ in range(4):
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(4)] = chance.choice((chance.randbytes(5), b"9" * 40, b"-", b""))
        assert set(diagnose(case, [bytes(data)]).blame) <= set(case["hosts"])
        ProgressReader().feed(bytes(data))
