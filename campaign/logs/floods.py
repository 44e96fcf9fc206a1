"""Samples a flood of one message. Reading every copy would block the ranks that write them."""

from collections import Counter

from campaign.logs.kinds import Kind
from campaign.logs.labels import split_labels
from campaign.logs.lines import readable
from campaign.logs.origin import HostMap
from campaign.logs.table import SignatureTable

LINES_AT_ONCE = 50_000  # recognised lines that are all read, however densely they come
BYTES_PER_LINE = 20_000  # of log, to earn one more

_KEPT = 4  # copies at each end of a block
_REPEATED = 32
# None of these accuses its reporter, or gives context to a later line.
_SAMPLED = (Kind.HARMLESS, Kind.LOST, Kind.TIMEOUT, Kind.ROUTE, Kind.TEARDOWN, Kind.STORAGE)


class FloodSampler:
    """Drops most copies of a repeated message once the allowance of lines to read is spent.

    Lines are copies if only their digits differ.
    """

    def __init__(self) -> None:
        self.allowance: float = LINES_AT_ONCE

    def sample(self, block: str, table: SignatureTable, host_map: HostMap) -> str:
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
            if count > _REPEATED and _may_be_sampled(lines[shapes.index(shape)], table, host_map)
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


def _may_be_sampled(line: str, table: SignatureTable, host_map: HostMap) -> bool:
    if not table.sieve.matches(line):
        return False
    line = readable(line)
    found = table.match(line, split_labels(line, host_map)[1])
    return not found or (found[0].kind in _SAMPLED and not found[0].custom)
