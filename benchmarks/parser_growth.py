"""Does any parser take more than linear time? python -m benchmarks.parser_growth [ROUNDS]

A piece of a real sample is repeated in place until the input has 16 KB, and then 128 KB. Exits 1 if
eight times the input takes over twenty times as long, in the best of three runs.
"""

import contextlib
import random
import resource
import sys
import time

from campaign.base.errors import CampaignError
from tests.fuzz.parsers import PARSERS, mangle

SMALL, FACTOR = 16 << 10, 8
NOISE_SECONDS = 0.002
MOST_MEMORY = 2 << 30  # a parser that blows up must not take the machine with it


def seconds(parse, text):
    began = time.process_time()
    with contextlib.suppress(CampaignError):
        parse(text)
    return max(NOISE_SECONDS, time.process_time() - began)


def growth(parse, chance):
    sample = chance.choice([sample for sample in PARSERS[parse] if sample])
    sample = mangle(sample, chance) if chance.random() < 0.5 else sample
    start = chance.randrange(len(sample) or 1)
    piece = sample[start : start + chance.choice((1, 1, 2, 3, 8, 40, 200))] or " "
    small, large = (
        sample[:start] + piece * (size // len(piece)) + sample[start:] for size in (SMALL, FACTOR * SMALL)
    )
    ratio = float("inf")
    for _ in range(3):
        slow = seconds(parse, large)
        if (ratio := min(ratio, slow / seconds(parse, small))) < 1.5 * FACTOR or slow > 2:
            break
    return ratio, slow, f"{piece[:30]!r} after {sample[max(0, start - 20) : start]!r}"


def main(rounds):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    missed = False
    for parse in PARSERS:
        chance = random.Random(parse.__name__)
        results = [growth(parse, chance) for _ in range(rounds)]
        ratio, _, where = max(results)
        slowest = max(slow for _, slow, _ in results)
        missed |= ratio > 20
        print(f"{parse.__name__:<15} x{ratio:<5.1f} at most {slowest:.2f} s; worst for {where}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 300))
