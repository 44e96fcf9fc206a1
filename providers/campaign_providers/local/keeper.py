"""The module that a local job's command line names. Earlier releases look for that text, so it stays."""

from campaign_providers.local.runner import main

__all__ = ["main"]
