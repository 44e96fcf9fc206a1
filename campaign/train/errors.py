"""How saving and loading fail. Each error is raised on every rank, and its message is one line."""

from campaign.base.errors import BadInput, CampaignError


class CheckpointUnreadable(CampaignError):
    """`<path>: <why>`. The checkpoint is at fault, so a campaign falls back to the one before."""


class CheckpointMismatch(BadInput):
    """The checkpoint is whole but belongs to another model or optimizer. An older one would not help."""


class CheckpointFailed(CampaignError):
    """A save was not committed. Earlier checkpoints are untouched."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, CampaignError) else f"{type(error).__name__}: {text}"
