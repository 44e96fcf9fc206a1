"""The run directory: events on disk, and the state folded from them."""
