"""A scheduler, a launcher, a framework and a recipe for campaign. `pyproject.toml` names them."""
