"""What a trainer may import."""
