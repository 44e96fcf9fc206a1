"""Decides from a run's losses whether to warn, to ride a spike out, or to roll back."""
