"""The Parsl plugin: an executor, the `stage_app` decorator, and futures that follow stages on the disk."""
