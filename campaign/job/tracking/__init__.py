"""Copies a stage's stored metrics to TensorBoard and W&B, from a process of their own."""
