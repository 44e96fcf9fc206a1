import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# A helper's failed assertion shows its values, as a test's does. This must come before the helpers' imports.
pytest.register_assert_rewrite(*(f"tests.{folder.name}" for folder in Path(__file__).parent.glob("*/")))

# ruff: noqa: E402
from campaign.base import clock
from tests.support.campaigns import Project
from tests.support.clock import FakeClock
from tests.support.faulty_storage import FaultyStorage, build_library
from tests.support.trainer_reports import ReportSink

# Tests start hundreds of interpreters, which should not each compile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Nor should each job start a process for TensorBoard. Its own tests ask for it.
os.environ["CAMPAIGN_TENSORBOARD"] = "off"
# A shell's background job ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keeps the tests' campaigns out of the user's own list."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path, monkeypatch)
    yield project
    project.close()


@pytest.fixture
def reports():
    sink = ReportSink()
    yield sink
    sink.close()


@pytest.fixture
def fake_clock():
    with clock.replaced_by(fake := FakeClock()):
        yield fake


@pytest.fixture(scope="session")
def storage_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def storage(project, storage_library):
    """Faults under the project's folder, for every process that the test starts."""
    storage = FaultyStorage(storage_library, project.folder, project.root / "storage-control")
    project.use(storage.env)
    return storage
