"""Readers for rows, text and token files, and their encoding as training sequences."""
