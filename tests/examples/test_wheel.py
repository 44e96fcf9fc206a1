"""The wheel holds all that the checkout does, and works away from it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("campaign", "providers/campaign_providers", "recipes/campaign_recipes")

pytestmark = pytest.mark.xdist_group("wheel")


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.fixture(scope="module")
def unpacked(source, tmp_path_factory):
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    unpacked = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(unpacked)
    return unpacked


def test_it_holds_every_file_of_the_packages_and_nothing_else(source, unpacked):
    (metadata,) = unpacked.glob("*.dist-info")
    assert set(unpacked.iterdir()) == {metadata, *(unpacked / Path(package).name for package in PACKAGES)}
    for package in PACKAGES:
        assert files_in(unpacked / Path(package).name) == files_in(source / package)
    assert "licenses/LICENSE" in files_in(metadata)


def test_its_demo_checks_outside_the_checkout(project, unpacked):
    project.use({"PYTHONPATH": str(unpacked)})
    project.cli("init")
    assert "grpo" in project.cli("check", "auroragpt.yaml").stdout
    where = subprocess.check_output([sys.executable, "-c", "import campaign; print(campaign.__file__)"])
    assert Path(where.decode()).is_relative_to(unpacked)
