"""Readers for text, JSONL and token files, and their encoding as training sequences."""
