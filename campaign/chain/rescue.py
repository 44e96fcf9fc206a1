"""What a node runs when its job's head is lost. Running jobs name it, so it stays here for good."""

import importlib

if __name__ == "__main__":
    importlib.import_module("campaign.job.head_failover").main()
