"""How a call to Globus can go wrong, by what the caller should do about it."""

import importlib.util

from campaign.base.errors import BadInput, CampaignError


class Unreachable(CampaignError):
    """Globus gave no clear answer. The call may have been carried out, and asking again may help."""


class LoginNeeded(CampaignError):
    """Nothing helps until somebody logs in."""


class GlobusRefused(CampaignError):
    """Globus said no, and would say so again."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("globus_sdk", "globus_compute_sdk"))):
        raise BadInput("Globus needs its SDKs: pip install 'globus-compute-sdk>=4.19' 'globus-sdk>=4.10'")
