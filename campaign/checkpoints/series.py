"""Which of the things that look like checkpoints are the ones that a trainer resumes from.

Beside those, trainers keep copies of the best one, exports and samples. These are never touched.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

_NUMBER = re.compile(r"\d+(\.\d+)?")
_SIDELINE = re.compile(
    r"(?<![a-z])(best|export|sample|ema|eval|final|backup|archive|merged|converted|milestone)(s|ed)?(?![a-z])",
    re.IGNORECASE,
)


def series_of(relative: str) -> str:
    """What the paths of one series share. Lightning numbers a folder anew for each launch."""
    return _NUMBER.sub("#", relative)


def main_series(checkpoints: Sequence[tuple[str, bool]]) -> list[str]:
    """Of relative paths, each with whether it is whole, those of the main series, the longest first."""
    members: defaultdict[str, list[str]] = defaultdict(list)
    for relative, _ in checkpoints:
        members[series_of(relative)].append(relative)
    proven = {series_of(relative) for relative, whole in checkpoints if whole} or set(members)
    ranks = {name: (bool(_SIDELINE.search(name)), len(PurePath(name).parts)) for name in proven}
    best = min(ranks.values(), default=None)
    chosen = sorted((name for name in ranks if ranks[name] == best), key=lambda n: (-len(members[n]), n))
    return [relative for name in chosen for relative in members[name]]
