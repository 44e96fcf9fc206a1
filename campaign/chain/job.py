"""The module that every job script runs. Queued scripts name it, so it stays here for good."""

import importlib
import sys

if __name__ == "__main__":
    sys.exit(importlib.import_module("campaign.job.main").main(*sys.argv[1:]))
