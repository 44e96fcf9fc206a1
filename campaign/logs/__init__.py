"""What a log says: how far training got, and why it ended."""
