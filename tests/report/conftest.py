import pytest

from tests.report.browser import chromium
from tests.report.staged import Staged


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def staged(tmp_path):
    return Staged(tmp_path / "run")
