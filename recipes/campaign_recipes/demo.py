"""The demo task: sort six digits. Small enough to learn on a laptop, and needs no network.

The SFT teacher is flawed on purpose: it often drops repeated digits, which leaves GRPO something to repair.
A tenth of the digit multisets appears only in the test set.
"""

import json
import random
import zlib
from collections.abc import Iterator
from pathlib import Path

_DIGITS = 6
_TEACHER_ERRORS = 0.6
_ROWS = {"pretrain": 20_000, "sft": 12_000, "grpo": 3_000, "test": 500}


def write_data(pretrain: Path, sft: Path, grpo: Path, test: Path, seed: int = 0) -> None:
    """The `data` stage: one folder of JSONL for each later stage."""
    for split, folder in {"pretrain": pretrain, "sft": sft, "grpo": grpo, "test": test}.items():
        folder.mkdir(parents=True)
        (folder / f"{split}.jsonl").write_bytes(jsonl(split, seed))
        print(f"wrote {_ROWS[split]} rows of {split} data", flush=True)


def jsonl(split: str, seed: int = 0) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in _rows(split, seed)).encode()


def _rows(split: str, seed: int) -> Iterator[dict[str, str]]:
    generator = random.Random(f"{split} {seed}")
    for _ in range(_ROWS[split]):
        digits, answer = _problem(generator, held_out=split == "test")
        if split == "pretrain":
            yield {"text": f"{digits}={answer}"}
        elif split == "sft":
            careless = generator.random() < _TEACHER_ERRORS
            yield {
                "prompt": f"Q{digits}A",
                "completion": "".join(sorted(set(answer))) if careless else answer,
            }
        else:
            yield {"prompt": f"Q{digits}A", "answer": answer}


def _problem(generator: random.Random, *, held_out: bool) -> tuple[str, str]:
    while True:
        digits = f"{generator.randrange(10**_DIGITS):0{_DIGITS}d}"
        answer = "".join(sorted(digits))
        if (zlib.crc32(answer.encode()) % 10 == 0) == held_out:
            return digits, answer
