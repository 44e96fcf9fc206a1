"""Errors whose message is meant for the user, with no traceback."""


class CampaignError(Exception):
    """Something went wrong that the message explains. The command line exits 1."""

    exit_code = 1


class BadInput(CampaignError, ValueError):
    """A file, flag or argument is wrong, and nothing was changed. The command line exits 2."""

    exit_code = 2
