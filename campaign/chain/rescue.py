"""What a node runs when its job's head is lost. Running jobs name it, so it stays here for good."""

import runpy

if __name__ == "__main__":
    runpy.run_module("campaign.job.head_failover", run_name="__main__")
