"""Keeps off what is on by default today, in a stage that a release without it froze, until it is updated.

Otherwise the same campaign file would differ from its own frozen copy, or change a run that nobody touched.
"""

from campaign.journal.stage_version import StageVersion
from campaign.spec.stage import Stage


def as_frozen(stage: Stage, old: StageVersion | None) -> Stage:
    """The stage as the release that froze `old` would have read it."""
    if old and "adapter" in old.predates and stage.adapter == "auto":
        return stage.model_copy(update={"adapter": old.stage.adapter})
    return stage


def still_predates(stage: Stage, old: StageVersion | None) -> tuple[str, ...]:
    """Of the keys that `old` was frozen without, those that `stage` leaves as they were."""
    return tuple(key for key in old.predates if getattr(stage, key) == getattr(old.stage, key)) if old else ()
