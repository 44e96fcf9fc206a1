import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(project):
    """Copies an example into the project's folder. `name` is its campaign's, if that is not the folder's."""

    def copy(folder, name=None):
        leftovers = shutil.ignore_patterns("runs", "runinfo", "__pycache__")
        shutil.copytree(EXAMPLES / folder, project.folder, dirs_exist_ok=True, ignore=leftovers)
        project.dir = project.folder / "runs" / (name or folder)

    return copy
