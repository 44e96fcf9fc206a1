"""Orders that are computed from a position, so that resuming needs the position alone."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction


class Interleaving:
    """An endless sequence in which each part has its weight's share of any stretch, give or take a few."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[part:]) for part, weight in enumerate(exact)]  # of what is left

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The part at this position, and how often it has come before."""
        for part, share in enumerate(self._shares[:-1]):
            before = math.floor(position * share)
            if math.floor((position + 1) * share) > before:
                return part, before
            position -= before
        return len(self._shares) - 1, position


def permuted(place: int, count: int, key: str) -> int:
    """One entry of a random permutation of `range(count)`, which may be too long to hold.

    A Feistel network permutes the next power of four, and is applied until the result is in range.
    """
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(4):
            digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << bits)
        if (place := left << bits | right) < count:
            return place
