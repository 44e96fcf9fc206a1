"""The module that every job script runs. Queued scripts name it, so it stays here for good."""

import runpy

if __name__ == "__main__":
    runpy.run_module("campaign.job.main", run_name="__main__")
