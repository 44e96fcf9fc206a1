import os

import pytest


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith("CAMPAIGN_") or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
