"""All that a package needs to add a scheduler, a launcher or a recipe. See docs/extending.md.

Import these names from here, as the modules behind them may move. Frameworks have `campaign.frameworks`.
"""

from campaign.spec.recipe import Recipe, RecipeInput
from campaign_providers.jobs import (
    Allocation,
    Deferred,
    JobInfo,
    JobRequest,
    Refused,
    Scheduler,
    SchedulerError,
    Unanswered,
)
from campaign_providers.launchers import Launch, Launcher, Placement
from campaign_providers.plugin import SchedulerPlugin
from campaign_providers.script import job_script

__all__ = [
    "Allocation",
    "Deferred",
    "JobInfo",
    "JobRequest",
    "Launch",
    "Launcher",
    "Placement",
    "Recipe",
    "RecipeInput",
    "Refused",
    "Scheduler",
    "SchedulerError",
    "SchedulerPlugin",
    "Unanswered",
    "job_script",
]
