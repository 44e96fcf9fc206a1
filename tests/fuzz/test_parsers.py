"""No crash on mangled input. benchmarks/parser_growth.py times the same parsers."""

import contextlib
import os
import random

import pytest

from campaign.base.errors import CampaignError
from tests.fuzz.parsers import PARSERS, mangle

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))


@pytest.mark.parametrize("parse", PARSERS, ids=lambda parse: parse.__name__)
def test_mangled_input_is_read_or_refused_with_a_message(parse):
    chance, read = random.Random(parse.__name__), 0
    for _ in range(ROUNDS):
        with contextlib.suppress(CampaignError):
            parse(mangle(chance.choice(PARSERS[parse]), chance))
            read += 1
    assert read, "the samples never get past the first check"
