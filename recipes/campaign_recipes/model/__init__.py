"""Hugging Face causal language models: opened, sharded, filled and exported."""
