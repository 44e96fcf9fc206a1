import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import require

ENDPOINT_CODE = Path(sys.prefix, "endpoint")  # where `make setup` puts globus-compute-endpoint


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keys, settings and tokens are the test's own."""
    for name in list(os.environ):
        if name.startswith(("GLOBUS_", "XDG_", "CAMPAIGN_GLOBUS", "CAMPAIGN_REMOTE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    (home / ".config/campaign").mkdir(parents=True)
    return home


@pytest.fixture
def configure(home):
    config = {}

    def configure(**sections):
        config.update(sections)
        (home / ".config/campaign/globus.yaml").write_text(json.dumps(config))

    return configure


@pytest.fixture
def globus(tmp_path, tmp_path_factory, monkeypatch, configure, project):
    """The stand-in, with every Globus client pointed at it. `near` holds the project, and `far` does not."""
    from tests.remote import stand_in as s

    far = tmp_path_factory.mktemp("far")
    globus = s.Globus(tmp_path_factory.mktemp("tasks"), {s.NEAR: tmp_path, s.FAR: far})
    globus.far = far
    project.use({f"GLOBUS_SDK_SERVICE_URL_{name}": globus.url for name in ("AUTH", "COMPUTE", "TRANSFER")})
    project.use({"GLOBUS_SDK_ENVIRONMENT": "local"})  # so that even Compute's own default is on loopback
    project.use({"GLOBUS_COMPUTE_CLIENT_ID": s.CLIENT, "GLOBUS_COMPUTE_CLIENT_SECRET": s.SECRET})
    project.use({"no_proxy": "127.0.0.1"})
    configure(
        endpoints={"site": {"id": s.ENDPOINT, "workdir": str(tmp_path / "work")}},
        collections={"near": {"id": s.NEAR, "root": str(tmp_path)}, "far": s.FAR},
    )
    yield globus
    globus.close()


@pytest.fixture(scope="session")
def worker():
    """CAMPAIGN_TEST_ENDPOINT_PYTHON names another Python, which has globus-compute-endpoint installed."""
    python = os.environ.get("CAMPAIGN_TEST_ENDPOINT_PYTHON")
    require(python or ENDPOINT_CODE.is_dir(), "`make setup` installs the endpoint's code")
    env = os.environ | ({} if python else {"PYTHONPATH": str(ENDPOINT_CODE)})
    command = [python or sys.executable, Path(__file__).with_name("worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=env) as process:
        yield process


@pytest.fixture
def site(globus, worker, project, tmp_path):
    """An endpoint that runs its tasks. The project's campaign is then the copy in its work directory."""
    globus.worker = worker
    project.dir = tmp_path / "work/demo/runs/demo"
    return globus
