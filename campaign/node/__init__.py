"""Runs on every compute node. Standard library only, Python 3.9 or later."""
