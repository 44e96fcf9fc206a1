"""All handling of checkpoints: finding, verifying, resuming, rolling back, copying and deleting them."""
