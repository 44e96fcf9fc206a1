import json

import pytest

from campaign.cli.main import _run
from campaign.forecast import summary


@pytest.fixture
def forecast(capsys, monkeypatch):
    monkeypatch.setattr(summary, "EFFORT", 100_000)

    def run(*arguments):
        assert _run(["forecast", *map(str, arguments)]) == (0, None)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run
