"""Pure decisions that return their reason."""
