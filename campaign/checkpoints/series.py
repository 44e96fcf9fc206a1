"""Which of the things that look like checkpoints are the ones that a trainer resumes from.

Beside those, trainers keep copies of the best one, exports and samples. These are never touched.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePath

from campaign.node.trainer.protocol import ORDERED

# A name under which a trainer writes what it will rename. `temp0.7` is a sampling temperature.
TEMPORARY_NAME = re.compile(
    r"(?<![a-z])(?:tmp|temp(?![-_=]?\d[.p]\d)|temporary|partial|incomplete|staging)(?![a-z])|^tmp",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\d+(\.\d+)?")
_COPY_WORD = re.compile(
    r"(?<![a-z])(?<!consumed_)"  # NeMo names each checkpoint by its `consumed_samples`
    r"(best|export|sample|ema|eval|final|backup|archive|merged|converted|milestone)(s|ed)?(?![a-z])",
    re.IGNORECASE,
)


def is_ordered(relative: str) -> bool:
    """Whether the job had an adapter make this save. Such saves count beside the trainer's own."""
    return relative.startswith(f"{ORDERED}/")


def series_of(relative: str) -> str:
    """What the paths of one series share. Lightning numbers a folder anew for each launch.

    NeMo adds `-last` to the newest.
    """
    return _NUMBER.sub("#", relative.removesuffix("-last"))


def is_named_like_a_copy(relative: str) -> bool:
    return bool(_COPY_WORD.search(relative))


def main_series(checkpoints: Sequence[tuple[str, bool]], own: Collection[str] = ()) -> list[str]:
    """Of relative paths, each with whether it is whole, those of the main series, the longest first."""
    members: defaultdict[str, list[str]] = defaultdict(list)
    for relative, _ in checkpoints:
        members[series_of(relative)].append(relative)
    proven = {series_of(relative) for relative, whole in checkpoints if whole} or set(members)
    chosen = sorted(series_that_count(proven, proven, own), key=lambda name: (-len(members[name]), name))
    return [relative for name in chosen for relative in members[name]]


def series_that_count(series: Collection[str], proven: Collection[str], own: Collection[str]) -> set[str]:
    """Those that rank at least as high as the best `proven` one.

    One that the stage has saved to, its `own`, gives way if it is named like a copy, but not for its depth.
    """
    best = min((_rank(name) for name in proven if not is_ordered(name)), default=None)
    if best is None:  # beside ordered saves, an export is no more to be resumed from than beside others
        return {name for name in series if not proven or is_ordered(name) or not any(_rank(name)[:2])}
    return {
        name
        for name in series
        if is_ordered(name) or _rank(name) <= best or (name in own and _rank(name)[:2] <= best[:2])
    }


def _rank(series: str) -> tuple[int, int, int]:
    """The lowest wins. Words are counted, so that one in a folder above every series changes nothing."""
    parts = PurePath(series).parts
    temporary = [part for part in parts[:-1] if TEMPORARY_NAME.fullmatch(part.strip("_"))]
    return len(_COPY_WORD.findall(series)), len(temporary), len(parts)
