"""Keeps off what is on by default today, in a stage that a release without it froze, until it is updated.

Otherwise the same campaign file would differ from its own frozen copy, or change a run that nobody touched.
"""

from campaign.journal.stage_version import StageVersion
from campaign.spec.build import site_heartbeat_limit
from campaign.spec.earlier_sites import as_earlier_site
from campaign.spec.stage import Stage, WatchdogSettings


def as_frozen(stage: Stage, old: StageVersion | None) -> Stage:
    """The stage as the release that froze `old` would have read it."""
    if old and "watchdog" in old.predates:
        stage = _with_earlier_heartbeat_limit(stage, old.stage)
    if old and "site" in old.predates:
        stage = stage.model_copy(update={"site": as_earlier_site(stage.site, old.stage.site)})
    if old and "adapter" in old.predates and stage.adapter == "auto":
        return stage.model_copy(update={"adapter": old.stage.adapter})
    return stage


def still_predates(stage: Stage, old: StageVersion | None) -> tuple[str, ...]:
    """Of the keys that `old` was frozen without, those that `stage` leaves as they were."""
    return tuple(key for key in old.predates if getattr(stage, key) == getattr(old.stage, key)) if old else ()


def branch_predates(stage: Stage, model: StageVersion) -> tuple[str, ...]:
    """A branch that changes a key of its model's site still has the rest as it was frozen."""
    if stage.site.name == model.stage.site.name:
        stage = stage.model_copy(update={"site": model.stage.site})
    return still_predates(stage, model)


def _with_earlier_heartbeat_limit(stage: Stage, old: Stage) -> Stage:
    """Where a stage now falls back on its site's limit, as with `watchdog: off`, it had the general one."""
    if old.watchdog.node != WatchdogSettings().node or stage.watchdog.node != site_heartbeat_limit(
        stage.site
    ):
        return stage
    return stage.model_copy(
        update={"watchdog": stage.watchdog.model_copy(update={"node": old.watchdog.node})}
    )
