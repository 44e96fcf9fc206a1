"""The scheduler contract suite."""
