"""Thins a flood of one message, which would otherwise hold up the ranks that write it."""

from collections import Counter

from campaign.logs.lines import readable
from campaign.logs.origin import Placement
from campaign.logs.table import Kind, Table

LINES_AT_ONCE = 50_000  # recognised lines that are all read, however densely they come
BYTES_PER_LINE = 20_000  # of log, to earn one more

_KEPT = 4  # copies at each end of a block
_REPEATED = 32
# None of these accuses its reporter, or gives context to a later line.
_THINNED = (Kind.HARMLESS, Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN, Kind.STORAGE)


class Floodgate:
    """Lines are copies if only their digits differ."""

    def __init__(self) -> None:
        self.allowance: float = LINES_AT_ONCE

    def thin(self, block: str, table: Table, placement: Placement) -> str:
        """The block itself, unless copies were dropped."""
        earned = max(-LINES_AT_ONCE, self.allowance) + len(block) / BYTES_PER_LINE
        self.allowance = min(LINES_AT_ONCE, earned)
        if self.allowance > 0 or "Traceback" in block:
            return block
        lines = block.split("\n")
        shapes = block.encode("latin-1").translate(None, b"0123456789").split(b"\n")
        surplus = {
            shape
            for shape, count in Counter(shapes).items()
            if count > _REPEATED and _says_little(lines[shapes.index(shape)], table, placement)
        }
        if not surplus:
            return block
        kept = {place for place, shape in enumerate(shapes) if shape not in surplus}
        backwards = shapes[::-1]
        for shape in surplus:
            kept.update(_first_places(shapes, shape))
            kept.update(len(shapes) - 1 - place for place in _first_places(backwards, shape))
        return "\n".join(lines[place] for place in sorted(kept))


def _first_places(shapes: list[bytes], shape: bytes) -> list[int]:
    places = [-1]
    for _ in range(_KEPT):
        places.append(shapes.index(shape, places[-1] + 1))
    return places[1:]


def _says_little(line: str, table: Table, placement: Placement) -> bool:
    if not table.sieve.matches(line):
        return False
    line = readable(line)
    found = table.match(line, placement.split(line)[1])
    return not found or (found[0].kind in _THINNED and not found[0].custom)
