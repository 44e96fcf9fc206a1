"""Builds the manual: its generated reference pages, and the site."""
