"""Runs the real recovery policy against simulated failures."""
