"""The Parsl plugin."""
