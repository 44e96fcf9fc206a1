"""Errors, durable writes and text decoding, shared by every layer."""
