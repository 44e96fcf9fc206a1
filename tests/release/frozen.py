"""The paths and names that queued and running jobs of the release reach for in the installed package."""

# Started by a stored command line, or imported long after a job's process began.
NAMES = [
    "campaign.cli.main:main",
    "campaign.node.agent:main",
    "campaign.node.shim:main",
    "campaign.node.command:NotWarm",
    "campaign.node.command:with_interpreter",
    "campaign.node.unpacking:LocalCopy",
    "campaign.node.unpacking:NotUnpacked",
    "campaign.node.variables:copy_folder",
    "campaign.node.warm.client:ForkedRank",
    "campaign.node.warm.client:ignored_signals",
    "campaign.node.warm.keeper:Keeper",
    "campaign_providers.jobs:Deferred",
    "campaign_providers.jobs:Refused",
    "campaign_providers.jobs:Unanswered",
    "campaign_providers.local.client:LocalScheduler",
    "campaign_providers.local.keeper:main",
    "campaign_providers.pbs.client:PbsScheduler",
    "campaign_providers.slurm.client:SlurmScheduler",
    "campaign_recipes.rewards:exact_match",
    *(f"campaign_recipes.catalog:{name}" for name in ("PRETRAIN", "SFT", "GRPO", "EVALUATE")),
]
# The same, where they need torch.
RECIPES = [
    "campaign_recipes.preload:__name__",
    *(f"campaign_recipes.{name}:run" for name in ("pretrain", "sft", "grpo", "evaluate")),
]

FILES = ("node/start.py", "node/call.py", "node/hook/sitecustomize.py", "node/warm/parent.py")
SIGNATURES = "policy/logs/signatures"

# What each process imports late. Those imports meet the modules that it has loaded from the release.
LATE = {
    "campaign.node.agent": (
        "campaign.node.unpacking",
        "campaign.node.variables",
        "campaign.node.warm.keeper",
    ),
    "campaign.node.shim": ("campaign.node.command", "campaign.node.warm.client"),
}
