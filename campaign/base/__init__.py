"""Errors, time, durable writes, storage outages and text, shared by every layer."""
