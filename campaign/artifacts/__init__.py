"""Typed, checksummed outputs and checkpoints."""
